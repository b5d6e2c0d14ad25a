#pragma once

#include <memory>
#include <string>

#include "common/net/address.h"
#include "common/net/transport.h"

namespace allot::net {

// A DNS lookup takes 5 s for each unreachable nameserver. No check waits for it.
inline constexpr Duration kResolveTimeout = std::chrono::seconds(15);

// Resolves `address` and tries each endpoint, allowing kStepTimeout each for the TCP and TLS
// handshakes. The destructor cancels. Used on the thread of `loop`.
class Dialer {
 public:
  // Receives a transport, or null and an error message. Never called inside the constructor.
  using DialCallback =
      std::move_only_function<void(std::shared_ptr<Transport>, const std::string& error_message)>;

  // `tls` is null for plain text.
  Dialer(Loop& loop, Address address, std::shared_ptr<TlsContext> tls, DialCallback on_dial);
  ~Dialer();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace allot::net
