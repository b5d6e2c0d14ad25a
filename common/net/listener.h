#pragma once

#include <memory>
#include <vector>

#include "common/net/address.h"
#include "common/net/limits.h"
#include "common/net/protocol.h"
#include "common/net/tls.h"
#include "common/net/unique_fd.h"

namespace allot::net {

class Acceptor;
class ConnectionSet;
struct ListenerState;

struct ListenerOptions {
  std::shared_ptr<TlsContext> tls;  // Null for plain text.
  std::size_t max_connections = kMaxConnections;
  std::size_t max_buffered_bytes = kMaxBufferedBytes;
  Timeouts timeouts;
};

// Serves a protocol on an address. It is used on the first of `loops`, and distributes connections
// to all of them round-robin.
class Listener {
 public:
  // Starts listening, or throws std::runtime_error with the address and the error. A unix socket's
  // file is replaced only if no process listens on it, and is removed on close.
  Listener(const std::vector<Loop*>& loops, const Address& address, ProtocolFactory make_protocol,
           ListenerOptions options = {});
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  // Closes the connections; those on another loop when it next runs or is destroyed. To destroy the
  // protocol's dependencies earlier, stop the loops and call close_after_stop().
  ~Listener();

  // Returns the bound address, in which port 0 is replaced by the assigned port.
  [[nodiscard]] const Address& get_address() const;
  // Thread-safe.
  [[nodiscard]] std::size_t get_connection_count() const;

  // Stops accepting, answers the received requests, and closes each connection. Calls `on_drained`
  // when all are closed, or at `deadline`, when it closes the rest. Call it once.
  void drain(Time deadline, Task on_drained);
  // Closes every connection synchronously. Requires that none of the loops is running.
  void close_after_stop();

 private:
  void dispatch_connection(UniqueFd socket, std::string ip);
  void post_to_sets(void (ConnectionSet::*action)());
  void check_drain();

  std::shared_ptr<ListenerState> state_;
  std::vector<std::shared_ptr<ConnectionSet>> sets_;
  std::size_t dispatch_count_ = 0;
  std::shared_ptr<Acceptor> acceptor_;
  Timer drain_timer_;
  Time drain_deadline_;
  Task on_drained_;
};

}  // namespace allot::net
