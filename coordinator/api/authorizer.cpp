#include "coordinator/api/authorizer.h"

#include <spdlog/spdlog.h>

#include <format>

#include "common/net/address.h"
#include "common/process/log.h"
#include "coordinator/api/problem.h"

namespace allot::coordinator::api {
namespace {

bool accepts_token(const std::optional<TokenFile>& file, std::string_view token) {
  return file && file->is_valid_token(token);
}

const char* describe_required_token(Permission permission) {
  if (permission == Permission::kRead) return "a read or admin token";
  return permission == Permission::kLease ? "an agent or admin token" : "an admin token";
}

}  // namespace

Authorizer::Authorizer(const TokenFiles& files, bool uses_tls)
    : scheme_(uses_tls ? "https://" : "http://") {
  if (!files.admin.empty()) admin_tokens_.emplace(files.admin);
  if (!files.agent.empty()) agent_tokens_.emplace(files.agent);
  if (!files.read.empty()) read_tokens_.emplace(files.read);
}

bool Authorizer::has_permission(std::string_view token, Permission permission) const {
  return !uses_tokens() || permission == Permission::kNone || accepts_token(admin_tokens_, token) ||
         (permission == Permission::kLease && accepts_token(agent_tokens_, token)) ||
         (permission == Permission::kRead && accepts_token(read_tokens_, token));
}

void Authorizer::require_permission(const http::Request& request, Permission permission) const {
  if (!uses_tokens()) return require_local_origin(request);
  const std::string_view token = request.get_bearer_token();
  if (has_permission(token, permission)) return;
  const bool is_known_token =
      accepts_token(agent_tokens_, token) || accepts_token(read_tokens_, token);
  throw Problem(is_known_token ? kPermissionDenied : kTokenRequired,
                "this needs {}; send it as Authorization: Bearer",
                describe_required_token(permission));
}

// A browser sends the page's site in Origin, or in Host after DNS rebinding.
void Authorizer::require_local_origin(const http::Request& request) const {
  const http::HeaderValue host = request.get_header("Host");
  const std::string self_origin = scheme_ + std::string(host.value);
  if (host.count > 1 || (host.count == 1 && !net::is_loopback_url(self_origin))) {
    throw Problem(kOriginForbidden, "with no token files, Host must be loopback, not {}",
                  quote_untrusted(host.value));
  }
  request.for_each_header("Origin", [&](std::string_view origin) {
    if (http::equals_ignore_case(origin, self_origin)) return;
    throw Problem(kOriginForbidden, "with no token files, Origin must be {}, not {}", self_origin,
                  quote_untrusted(origin));
  });
}

void Authorizer::reload_tokens() {
  for (std::optional<TokenFile>* file : {&admin_tokens_, &agent_tokens_, &read_tokens_}) {
    try {
      if (*file) (*file)->reload();
    } catch (const std::runtime_error& error) {
      spdlog::error("{}; keeping its old tokens", error.what());
    }
  }
}

}  // namespace allot::coordinator::api
