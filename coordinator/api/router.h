#pragma once

#include <functional>

#include "coordinator/api/apply_handler.h"
#include "coordinator/api/authorizer.h"
#include "coordinator/api/cluster_query_executor.h"
#include "coordinator/api/handlers.h"
#include "coordinator/runtime/link_server.h"

namespace allot::coordinator::api {

inline constexpr std::size_t kMaxBodyBytes = std::size_t{128} << 10;

// The coordinator's HTTP API: matches a request to a route, checks its permission and calls its
// handler. Used on the loop.
class Router {
 public:
  struct Route {
    std::string_view method;
    std::string_view path;  // May have the segments {name} and {key}.
    Permission permission;
    std::function<void(RequestContext&)> handler;
    std::array<std::string_view, 3> parameter_names;
  };

  Router(net::Loop& loop, CoordinatorRuntime& runtime, LinkServer& link_server,
         const Authorizer& authorizer, PeerClientPool::Settings peer_settings = {});

  void handle_request(const http::Request& request, http::Exchange& exchange);
  // Only a client that may send a budgets file can make the server buffer a large body.
  [[nodiscard]] std::size_t get_body_limit(const http::Request& head) const;
  [[nodiscard]] const std::vector<Route>& get_routes() const { return routes_; }

 private:
  void dispatch_request(const http::Request& request, http::Exchange& exchange);
  void handle_apply(RequestContext& context);
  void open_link(RequestContext& context);

  CoordinatorRuntime& runtime_;
  LinkServer& link_server_;
  const Authorizer& authorizer_;
  ClusterQueryExecutor query_executor_;
  MetricsHandler metrics_handler_;
  ApplyHandler apply_handler_;
  std::vector<Route> routes_;
};

}  // namespace allot::coordinator::api
