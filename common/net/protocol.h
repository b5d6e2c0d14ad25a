#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/net/reply_queue.h"

namespace allot::net {

class InputBuffer;
class Transport;

struct PeerInfo {
  std::string ip;              // Without brackets or port; empty on a unix socket.
  std::size_t loop_index = 0;  // The index of the listener's loop that serves the connection.
};

struct Input {
  // Starts at the first unconsumed byte. Its address may differ between calls.
  std::string_view bytes;
  Time now;
  // The server is stopping, and has received nothing beyond `bytes`.
  bool is_final = false;
  InputBuffer* buffer = nullptr;  // The owner of `bytes`, if they came from a connection.
};

enum class NextAction : std::uint8_t {
  kContinue,           // Call consume() again with the remaining bytes, if any.
  kNeedMore,           // Call consume() again when more bytes have been received.
  kClose,              // Send the replies, including deferred ones, and close.
  kTransferTransport,  // Send the replies, and call transfer_transport().
};

struct ConsumeResult {
  std::size_t consumed_bytes = 0;
  NextAction action = NextAction::kContinue;
};

struct TimeoutCheck {
  Time now;
  Duration request_timeout{};
  bool stopping = false;
};

enum class RejectReason : std::uint8_t { kTooManyConnections, kOutOfMemory, kRequestTimeout };

// Converts one connection's bytes to replies. It does no I/O, and is called on one thread.
class Protocol {
 public:
  virtual ~Protocol() = default;

  // Handles at most one request. It must bound the number of bytes that it leaves unconsumed.
  virtual ConsumeResult consume(const Input& input, ReplyQueue& replies) = 0;
  // Appends the error reply for `reason`. The connection then closes.
  virtual void reject(RejectReason reason, ReplyQueue& replies) = 0;
  // Takes ownership of the transport. The listener no longer counts, times out or drains it.
  virtual void transfer_transport(const std::shared_ptr<Transport>& /*transport*/) {}

  // The remaining methods are for a protocol that replies out of order and stores its own requests.
  // flush() runs before each write, and after ReplyQueue::request_flush(). False closes the
  // connection.
  virtual bool flush(ReplyQueue& /*replies*/) { return true; }
  // Runs periodically. While it returns true, a stopping server waits for flush() to return false.
  virtual bool check_timeouts(const TimeoutCheck& /*check*/, ReplyQueue& /*replies*/) {
    return false;
  }
  // Nothing more can be sent. The destructor may run much later.
  virtual void on_closed() {}
  // Returns the approximate size of its stored requests, in bytes.
  [[nodiscard]] virtual std::size_t get_memory_usage() const { return 0; }
};

// Called on each connection's loop, so possibly on several threads concurrently.
using ProtocolFactory = std::function<std::unique_ptr<Protocol>(PeerInfo)>;

}  // namespace allot::net
