#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include "common/net/input_buffer.h"
#include "common/net/listener.h"
#include "common/net/transport.h"

namespace allot::net {

class Connection;

// The state that all loops of one listener share.
struct ListenerState {
  ListenerOptions options;
  ProtocolFactory make_protocol;
  std::atomic<std::size_t> connection_count = 0;  // Incremented on accept.
  std::atomic<std::size_t> buffered_bytes = 0;
};

// One listener's connections on one loop. Private to this directory. Not thread-safe.
class ConnectionSet : public std::enable_shared_from_this<ConnectionSet> {
 public:
  ConnectionSet(Loop& loop, std::shared_ptr<ListenerState> state);
  ~ConnectionSet() { close_all(); }

  [[nodiscard]] Loop& get_loop() const { return loop_; }
  void add(UniqueFd socket, PeerInfo peer, bool over_limit);
  void drain();
  // Also closes connections that are added later.
  void close_all() noexcept;

  // Called by Connection.
  [[nodiscard]] bool is_draining() const { return draining_; }
  [[nodiscard]] const Timeouts& get_timeouts() const { return state_->options.timeouts; }
  // Flushes `connection` after the tasks that are queued now, so that their replies share a write.
  void schedule_flush(std::shared_ptr<Connection> connection);
  [[nodiscard]] bool has_memory_capacity(std::size_t old_bytes, std::size_t new_bytes) const;
  void update_buffered_bytes(std::size_t old_bytes, std::size_t new_bytes);
  void remove(const std::shared_ptr<Connection>& connection);

 private:
  using ConnectionList = std::vector<std::shared_ptr<Connection>>;

  void flush_scheduled();
  void check_timeouts();
  void schedule_timeout_check();

  Loop& loop_;
  std::shared_ptr<ListenerState> state_;
  std::unordered_set<std::shared_ptr<Connection>> connections_;
  ConnectionList flush_queue_;
  ConnectionList flush_batch_;
  Timer timeout_timer_;
  bool draining_ = false;
  bool closed_ = false;
};

// One client connection: reads, passes every complete request to the protocol, and writes the
// replies together. Bounds the client's time and memory. Private to this directory. Used on its
// set's loop; the set outlives it or closes it first.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(ConnectionSet& set, std::shared_ptr<Transport> transport,
             std::unique_ptr<Protocol> protocol);

  void start();
  // Stops serving requests, sends the protocol's error for `reason`, and closes.
  void reject(RejectReason reason);
  // Sends the deferred replies that have completed.
  void flush_deferred();
  // Applies the timeouts, and frees idle memory.
  void check_timeouts(Time now);
  void close();

 private:
  enum class Phase : std::uint8_t {
    kServing,
    kClosing,    // Replies remain to be sent.
    kUpgrading,  // Replies remain to be sent before the transport is transferred.
    kLingering,  // Closing with unread input would send a TCP reset, which can discard replies.
    kClosed,
  };

  void advance();
  void serve_requests();
  void apply_next_action(NextAction action);
  void read();
  void on_read(std::error_code error, std::size_t count);
  void write();
  void on_written(std::error_code error, std::size_t count);
  void finish_closing();
  void unregister();

  void account_memory();
  void trim_buffers();
  void close_gracefully();
  void handle_timeout();

  [[nodiscard]] bool has_request() const { return !input_.empty() && !needs_input_; }
  // A large reply is written in chunks, so that other connections are served in between.
  [[nodiscard]] std::string_view get_next_chunk() const {
    return unsent_.substr(0, kMaxUnsentBytes);
  }
  [[nodiscard]] bool can_serve() const;
  [[nodiscard]] bool is_output_flushed() const;
  [[nodiscard]] bool has_partial_request() const;
  [[nodiscard]] std::size_t get_accountable_bytes() const;
  [[nodiscard]] Duration get_timeout() const;

  ConnectionSet& set_;
  std::shared_ptr<Transport> transport_;
  std::unique_ptr<Protocol> protocol_;
  std::shared_ptr<ReplyQueue> replies_ = std::make_shared<ReplyQueue>();
  InputBuffer input_;
  std::string output_;
  std::string_view unsent_;  // A suffix of `output_`.
  std::size_t accounted_bytes_ = 0;

  Phase phase_ = Phase::kServing;
  bool handshake_done_ = false;
  bool reading_ = false;
  bool writing_ = false;
  bool needs_input_ = false;
  bool input_ended_ = false;
  bool flush_scheduled_ = false;

  // Requests only set `progressed_`; check_timeouts() converts it to `last_progress_at_`.
  bool progressed_ = true;
  Time last_progress_at_;
};

}  // namespace allot::net
