#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <string>

#include "agent/runtime/runtime.h"
#include "common/net/listener.h"

namespace allot::agent::runtime {

// How long shutdown waits for client connections to drain.
inline constexpr Duration kClientDrainTimeout = std::chrono::seconds(5);

struct ClientAuth {
  std::string token_file;
  bool auth_disabled = false;  // Allows clients without a token on any address.
};

// Owns the listeners of all frontends, the client tokens and graceful shutdown. Must be used on the
// first loop, except as noted.
class FrontendListeners {
 public:
  // Throws if the token file is unreadable or invalid.
  FrontendListeners(Runtime& runtime, const ClientAuth& auth);

  // Throws if binding fails, or if `address` is not loopback while trusts_loopback().
  void listen(const net::Address& address, std::string_view frontend_name,
              net::ProtocolFactory protocol);
  // For endpoints that need no authentication.
  void listen_without_auth(const net::Address& address, std::string_view frontend_name,
                           net::ProtocolFactory protocol);

  // The four const methods are thread-safe.
  [[nodiscard]] bool needs_token() const { return tokens_.has_value(); }
  // Returns true if a local connection is the only authentication.
  [[nodiscard]] bool trusts_loopback() const { return !tokens_ && !auth_disabled_; }
  [[nodiscard]] bool accepts_token(std::string_view token) const {
    return !tokens_ || tokens_->is_valid_token(token);
  }
  // Increases with each reload of the tokens.
  [[nodiscard]] std::uint64_t get_token_version() const { return token_version_; }

  // Reloads client and link credentials. An invalid file is logged, and its old contents stay.
  void reload_credentials();
  // Drains the connections, and then shuts the runtime down. Idempotent.
  void stop();
  // Closes the connections, which calls into their frontends. The loops must have stopped.
  void close();

 private:
  Runtime& runtime_;
  bool auth_disabled_;
  std::optional<TokenFile> tokens_;
  std::atomic<std::uint64_t> token_version_ = 0;
  std::deque<net::Listener> listeners_;
  bool stopping_ = false;
  std::size_t drained_count_ = 0;
};

}  // namespace allot::agent::runtime
