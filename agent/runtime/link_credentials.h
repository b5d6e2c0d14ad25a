#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/net/websocket.h"
#include "common/process/token_file.h"

namespace allot::agent::link {

struct Options {
  std::vector<net::Url> coordinator_urls;  // At least one; they are tried in turn.
  std::string token_file;                  // Empty for no token.
  std::string ca_file;                     // Empty for the system's CA certificates.
};

// The token and CA certificates that all of an agent's links share. Not thread-safe.
class LinkCredentials {
 public:
  // Throws if a file is unreadable or invalid.
  explicit LinkCredentials(const Options& options);

  // Parses a URL that a coordinator advertises. Throws std::invalid_argument if it is malformed, or
  // would downgrade the link from TLS.
  [[nodiscard]] net::Url parse_advertised_url(std::string_view url) const;
  net::WebSocketTarget make_target(const net::Url& url);
  // Reloads the files for new connections. An invalid file is logged, and its old contents stay.
  void reload();

 private:
  bool requires_tls_;
  std::optional<TokenFile> token_;
  std::shared_ptr<net::TlsContext> tls_;
};

}  // namespace allot::agent::link
