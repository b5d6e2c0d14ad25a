#include "coordinator/api/router.h"

#include <format>

#include "common/base/strings.h"
#include "common/budget/serialization.h"
#include "common/http/request.h"
#include "common/process/log.h"

namespace allot::coordinator::api {
namespace {

// Still percent-encoded.
struct PathCaptures {
  std::optional<std::string_view> name;
  std::optional<std::string_view> key;
};

std::string_view take_segment(std::string_view& path) {
  path.remove_prefix(1);
  const std::string_view segment = path.substr(0, path.find('/'));
  path.remove_prefix(segment.size());
  return segment;
}

std::optional<PathCaptures> match_path(std::string_view pattern, std::string_view path) {
  PathCaptures captures;
  while (!pattern.empty() && path.starts_with('/')) {
    const std::string_view expected = take_segment(pattern);
    const std::string_view actual = take_segment(path);
    if (expected.starts_with('{')) {
      (expected == "{name}" ? captures.name : captures.key) = actual;
    } else if (expected != actual) {
      return std::nullopt;
    }
  }
  return pattern.empty() && path.empty() ? std::optional(captures) : std::nullopt;
}

std::string decode_capture(std::optional<std::string_view> raw, const char* capture_name,
                           auto validate) {
  if (!raw) return "";
  std::string scratch;
  const auto text = http::decode_path_segment(*raw, scratch);
  if (!text) throw Problem(kInvalidRequest, "the {} has a malformed % escape", capture_name);
  validate(*text);
  return std::string(*text);
}

void reject_unrouted(const http::Request& request, http::Exchange& exchange,
                     const std::vector<std::string_view>& methods) {
  if (methods.empty())
    throw Problem(kPathNotFound, "there is no route for {}", quote_untrusted(request.path));
  const std::string allow = join_strings(methods, ", ");
  send_problem(
      exchange, kMethodNotAllowed,
      std::format("the method {} is not one of {}", quote_untrusted(request.method), allow),
      std::array{http::Header{"Allow", allow}});
}

}  // namespace

Router::Router(net::Loop& loop, CoordinatorRuntime& runtime, LinkServer& link_server,
               const Authorizer& authorizer, PeerClientPool::Settings peer_settings)
    : runtime_(runtime),
      link_server_(link_server),
      authorizer_(authorizer),
      query_executor_(loop, runtime, std::move(peer_settings)),
      metrics_handler_(loop),
      apply_handler_(loop, runtime) {
  using enum Permission;
  const auto apply_file = [this](RequestContext& context) { handle_apply(context); };
  routes_ = {
      {"GET", "/", kNone, get_dashboard},
      {"GET", "/dashboard/{name}", kNone, get_dashboard},
      {"GET", "/healthz", kNone, get_health},
      {"GET", "/readyz", kNone, get_readiness},
      {"GET", "/openapi.json", kRead, get_openapi},
      {"GET", "/metrics", kRead,
       [this](RequestContext& context) { metrics_handler_.handle_request(context); }},
      {"GET", kLinkPath, kLease, [this](RequestContext& context) { open_link(context); }},
      {"GET", "/v1/overview", kRead, get_overview, {"prefix", "after"}},
      {"GET", "/v1/agents", kRead, list_agents},
      {"POST", "/v1/agents/adopt", kAdmin, adopt_agents},
      {"GET", "/v1/coordinators", kRead, list_coordinators},
      {"POST", kApplyPath, kRead, apply_file, {"dry_run", "prune", "force"}},
      {"POST", "/v1/backup", kAdmin, read_backup_chunk, {"after"}},
      {"GET", "/v1/budgets", kRead, list_budgets, {"after"}},
      {"GET", "/v1/budgets/{name}", kRead, get_budget},
      {"PUT", "/v1/budgets/{name}", kAdmin, put_budget, {"force"}},
      {"DELETE", "/v1/budgets/{name}", kAdmin, delete_budget},
      {"GET", "/v1/budgets/{name}/usage", kRead, get_usage, {"key", "tier"}},
      {"POST", "/v1/budgets/{name}/reset", kAdmin, reset_budget, {"key", "all"}},
      {"GET", "/v1/budgets/{name}/overrides", kRead, list_overrides, {"after"}},
      {"GET", "/v1/budgets/{name}/overrides/{key}", kRead, get_override},
      {"PUT", "/v1/budgets/{name}/overrides/{key}", kAdmin, put_override},
      {"DELETE", "/v1/budgets/{name}/overrides/{key}", kAdmin, delete_override},
  };
}

void Router::handle_request(const http::Request& request, http::Exchange& exchange) {
  with_problem_response(exchange, [&] { dispatch_request(request, exchange); });
}

void Router::dispatch_request(const http::Request& request, http::Exchange& exchange) {
  std::vector<std::string_view> methods;
  for (const Route& route : routes_) {
    const auto captures = match_path(route.path, request.path);
    if (!captures) continue;
    methods.push_back(route.method == "GET" ? "GET, HEAD" : route.method);
    if (route.method != (request.is_get() ? "GET" : request.method)) continue;
    authorizer_.require_permission(request, route.permission);
    // Ignoring a key in the body of a reset would refill more buckets than intended.
    const bool takes_body = route.method == "PUT" || route.path == kApplyPath;
    if (!takes_body && !request.body.empty() && request.body != "{}") {
      throw Problem(kInvalidRequest, "this request takes no body; parameters go in the query");
    }
    RequestContext context{request,
                           exchange,
                           runtime_,
                           query_executor_,
                           decode_capture(captures->name, "name", validate_name),
                           decode_capture(captures->key, "key", validate_key),
                           QueryParameters(request.query, route.parameter_names)};
    return route.handler(context);
  }
  authorizer_.require_permission(request, Permission::kRead);
  reject_unrouted(request, exchange, methods);
}

std::size_t Router::get_body_limit(const http::Request& head) const {
  const bool allows_large_body =
      head.path == kApplyPath &&
      authorizer_.has_permission(head.get_bearer_token(), Permission::kRead);
  return allows_large_body ? kMaxApplyBytes : kMaxBodyBytes;
}

void Router::handle_apply(RequestContext& context) {
  if (!context.parameters.get_flag("dry_run"))
    authorizer_.require_permission(context.request, Permission::kAdmin);
  apply_handler_.handle_request(
      context, authorizer_.has_permission(context.request.get_bearer_token(), Permission::kAdmin));
}

void Router::open_link(RequestContext& context) {
  context.require_not_stopping();
  if (!link_server_.has_capacity())
    throw Problem(kOverloaded, "there are already {} links", kMaxLinks);
  LinkServer::LinkPeer peer{std::string(context.request.peer_ip),
                            std::string(context.request.get_bearer_token())};
  context.exchange.upgrade([this, link_peer = std::move(peer)](net::Upgrade upgrade) mutable {
    link_server_.accept_link(std::move(upgrade), std::move(link_peer));
  });
}

}  // namespace allot::coordinator::api
