#include "common/process/metrics.h"
#include "common/wire/protocol_constants.h"
#include "coordinator/api/cluster_query_executor.h"
#include "coordinator/api/handlers.h"

namespace allot::coordinator::api {
namespace {

using enum MetricType;

struct BudgetMetricValues : BudgetCounters {
  std::string name;
  double limit_per_second = 0;
  double shared = 0;
};

struct MetricValues {
  CoordinatorTotals totals;
  StoreCounters store_totals;
  bool serving = false;
  bool store_failing = false;
  ClusterTopology topology;
  Duration max_lease_age{};
  std::size_t rejected_agent_count = 0;
  std::vector<BudgetMetricValues> budgets;
};

MetricValues collect_metric_values(const CoordinatorRuntime& runtime, ClusterTopology topology) {
  const Coordinator& core = runtime.get_core();
  MetricValues values{core.get_totals(), runtime.get_store_counters(), core.is_serving(),
                      core.is_store_failing(), std::move(topology)};
  // Every report renews an agent's leases, so its idle duration equals their age.
  for (const AgentStatus& agent : runtime.list_agents()) {
    if (agent.idle_duration <= kLeaseTtl)
      values.max_lease_age = std::max(values.max_lease_age, agent.idle_duration);
  }
  values.rejected_agent_count = runtime.list_rejected_agents().size();
  values.budgets.reserve(core.get_catalog().get_budgets().size());
  for (const auto& [name, budget_state] : core.get_catalog().get_budgets()) {
    const Budget& budget = budget_state.get_budget();
    const bool shared = !budget.per_key && budget.enforcement != Enforcement::kLocal;
    values.budgets.push_back({budget_state.counters, name,
                              budget_state.get_limit("", 0).get_rate_per_second(),
                              shared ? 1.0 : 0.0});
  }
  return values;
}

std::vector<MetricFamily> make_global_families(const MetricValues& values) {
  const CoordinatorTotals& totals = values.totals;
  const StoreCounters& store = values.store_totals;
  const ClusterTopology& topology = values.topology;
  std::vector<MetricFamily> families;
  const auto add = [&](MetricType type, const char* name, const char* help, auto value) {
    families.push_back({name, help, type, {{.value = static_cast<double>(value)}}});
  };
  add(kGauge, "allot_agents", "Agents that are connected.", totals.agent_count);
  add(kGauge, "allot_agents_lost", "Agents lost without a shutdown.", totals.lost_agent_count);
  add(kGauge, "allot_agents_rejected", "Agents whose budgets are from another store.",
      values.rejected_agent_count);
  add(kGauge, "allot_budgets", "Budgets that exist.", values.budgets.size());
  add(kGauge, "allot_keys", "Buckets held in memory.", totals.key_count);
  add(kGauge, "allot_serving", "0 during the takeover after a crash.", values.serving);
  add(kCounter, "allot_lease_requests_total", "Lease requests, one for each bucket.",
      totals.lease_request_count);
  add(kGauge, "allot_lease_age_seconds", "The maximum idle time of an agent, up to the lease TTL.",
      to_seconds(values.max_lease_age));
  add(kCounter, "allot_recalls_total", "Leases recalled early.", totals.recall_count);
  add(kGauge, "allot_store_failing", "1 if the last commit failed.", values.store_failing);
  add(kCounter, "allot_store_commits_total", "Commits that succeeded.", store.commit_count);
  add(kCounter, "allot_store_failures_total", "Commits that failed.", store.failure_count);
  families.push_back(make_histogram("allot_store_commit_duration_seconds", "How long commits took.",
                                    store.commit_latency));
  add(kGauge, "allot_shards_owned", "Shards that this coordinator serves.",
      topology.served_shards.size());
  add(kGauge, "allot_shards_unowned", "Shards with no live owner.", topology.unowned_shards.size());
  add(kGauge, "allot_coordinators", "Live coordinators, this one included.",
      topology.owners.size());
  add(kGauge, "allot_store_in_touch", "0 while disconnected from etcd.", topology.store_connected);
  return families;
}

std::string render_metric_values(const MetricValues& values) {
  std::vector<MetricFamily> families = make_global_families(values);

  const auto add = [&](MetricType type, const char* name, const char* help, auto member) {
    MetricFamily& family = families.emplace_back(MetricFamily{name, help, type});
    for (const BudgetMetricValues& budget : values.budgets) {
      family.samples.push_back({{{"budget", budget.name}}, budget.*member});
    }
  };
  add(kGauge, "allot_budget_limit_per_second", "A bucket's long-run rate; 0 for concurrency.",
      &BudgetMetricValues::limit_per_second);
  add(kGauge, "allot_budget_shared", "1 if the whole fleet shares one bucket.",
      &BudgetMetricValues::shared);
  add(kCounter, "allot_tokens_reclaimed_total", "Tokens released unspent.",
      &BudgetCounters::reclaimed_tokens);
  add(kCounter, "allot_tokens_lost_total", "Tokens on leases that expired.",
      &BudgetCounters::lost_tokens);
  add(kCounter, "allot_tokens_standby_spent_total", "Tokens charged for spending during outages.",
      &BudgetCounters::fallback_spent_tokens);
  add(kCounter, "allot_tokens_dropped_total", "Tokens of charges dropped at twice max_keys.",
      &BudgetCounters::dropped_tokens);
  return render_metrics(families);
}

}  // namespace

void MetricsHandler::handle_request(RequestContext& context) {
  if (in_flight_count_ >= kMaxScrapes)
    throw Problem(kOverloaded, "too many scrapes are in flight; try again");
  ++in_flight_count_;
  worker_.post([this,
                values =
                    collect_metric_values(context.runtime, context.query_executor.get_topology()),
                deferred_reply = context.exchange.defer()]() mutable {
    std::string prepared =
        deferred_reply.prepare({200, kMetricsContentType, render_metric_values(values)});
    loop_.post([this, bytes = std::move(prepared), reply = std::move(deferred_reply)]() mutable {
      --in_flight_count_;
      reply.send_prepared(std::move(bytes));
    });
  });
}

}  // namespace allot::coordinator::api
