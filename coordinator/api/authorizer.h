#pragma once

#include <array>
#include <optional>

#include "common/http/request.h"
#include "common/process/token_file.h"

namespace allot::coordinator::api {

enum class Permission : std::uint8_t { kNone, kRead, kLease, kAdmin };

// File paths; empty if not configured.
struct TokenFiles {
  std::string admin;
  std::string agent;
  std::string read;
};

// Checks bearer tokens. With no token file, every local client except a web page has all
// permissions. Used on the loop.
class Authorizer {
 public:
  // `uses_tls` selects the scheme of this server's origin. Throws if a file is unreadable or empty.
  Authorizer(const TokenFiles& files, bool uses_tls);

  // Throws a Problem unless `request` has `permission`.
  void require_permission(const http::Request& request, Permission permission) const;
  [[nodiscard]] bool has_permission(std::string_view token, Permission permission) const;
  // If a file is unreadable, logs the error and keeps its previous tokens.
  void reload_tokens();

 private:
  [[nodiscard]] bool uses_tokens() const { return admin_tokens_ || agent_tokens_ || read_tokens_; }
  void require_local_origin(const http::Request& request) const;

  std::optional<TokenFile> admin_tokens_;
  std::optional<TokenFile> agent_tokens_;
  std::optional<TokenFile> read_tokens_;
  std::string scheme_;
};

}  // namespace allot::coordinator::api
