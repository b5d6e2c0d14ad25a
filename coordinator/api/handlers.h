#pragma once

#include "common/net/worker.h"
#include "coordinator/api/request_context.h"

// The route handlers. Each runs on the loop, and replies or throws a Problem or InvalidInput.
namespace allot::coordinator::api {

void list_budgets(RequestContext& context);
void get_budget(RequestContext& context);
void put_budget(RequestContext& context);
void delete_budget(RequestContext& context);
void reset_budget(RequestContext& context);

void list_overrides(RequestContext& context);
void get_override(RequestContext& context);
void put_override(RequestContext& context);
void delete_override(RequestContext& context);

void read_backup_chunk(RequestContext& context);
void get_dashboard(RequestContext& context);
void get_overview(RequestContext& context);
void get_usage(RequestContext& context);
void list_agents(RequestContext& context);
void adopt_agents(RequestContext& context);
void list_coordinators(RequestContext& context);
void get_openapi(RequestContext& context);
void get_health(RequestContext& context);
void get_readiness(RequestContext& context);

// The maximum number of scrapes in flight. Further ones get a 503.
inline constexpr std::size_t kMaxScrapes = 32;

// Serves /metrics. Copies the values on the loop, and renders them on a worker thread.
class MetricsHandler {
 public:
  explicit MetricsHandler(net::Loop& loop) : loop_(loop) {}
  void handle_request(RequestContext& context);

 private:
  net::Loop& loop_;
  std::size_t in_flight_count_ = 0;
  net::Worker worker_;
};

}  // namespace allot::coordinator::api
