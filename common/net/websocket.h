#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "common/net/address.h"
#include "common/net/loop.h"
#include "common/net/tls.h"

namespace allot::net {

class Transport;

// A valid, unanswered WebSocket upgrade request. Destroying it closes the connection.
struct Upgrade {
  std::shared_ptr<Transport> transport;
  std::string key;
};

struct WebSocketTarget {
  Url url;
  std::string path;
  std::string token;                // Sent as a bearer token, unless empty.
  std::shared_ptr<TlsContext> tls;  // For https; null trusts the system's CAs.
};

// Carries binary messages of up to kMaxMessageBytes, on one loop. It neither pings nor reconnects.
class WebSocket {
 public:
  // Each is optional. They run on the loop, never inside a call to the WebSocket, and may destroy
  // it. None runs after on_close or after it is destroyed.
  struct Callbacks {
    Task on_open;
    // `message` is valid only during the call.
    std::move_only_function<void(std::string_view message)> on_message;
    // All queued messages have been written to the kernel.
    Task on_drained;
    // The WebSocket failed to open, or has closed. `reason` is safe to log.
    std::move_only_function<void(const std::string& reason)> on_close;
  };

  // The server side, on the loop of `upgrade.transport`.
  WebSocket(Upgrade upgrade, Callbacks callbacks);
  // The client side. Each handshake step times out after kStepTimeout.
  WebSocket(Loop& loop, WebSocketTarget target, Callbacks callbacks);
  WebSocket(const WebSocket&) = delete;
  WebSocket& operator=(const WebSocket&) = delete;
  // Closes the connection or cancels the dial immediately.
  ~WebSocket();

  // Queues `message`, even before the WebSocket is open; ignores it once closing. Exceeding
  // kMaxMessageBytes or kMaxSendQueueBytes closes the WebSocket.
  void send(std::string message);
  [[nodiscard]] std::size_t get_queued_bytes() const;
  // Sends the queued messages and closes gracefully, within kStepTimeout. Then on_close runs.
  void close();

 private:
  class Session;
  std::shared_ptr<Session> session_;
};

}  // namespace allot::net
