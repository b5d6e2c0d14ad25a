#include "agent/frontend/shared/metrics_snapshot.h"

#include <algorithm>
#include <numeric>

#include "agent/frontend/shared/decision_format.h"
#include "common/process/metrics.h"

namespace allot::agent::api {
namespace {

struct BudgetCounts {
  std::shared_ptr<const Budget> budget;
  double allowed = 0;
  double shadow_denied = 0;
  std::array<double, std::tuple_size_v<decltype(BudgetCounters::denied)>> denied{};
  double waited = 0;
  double degraded = 0;
  double tokens_spent = 0;
};

double load_counter(const BudgetCounters::Counter& count) {
  return static_cast<double>(count.load(std::memory_order_relaxed));
}

BudgetCounts copy_budget_counts(const BudgetState& budget_state) {
  const BudgetCounters& counters = budget_state.counters;
  BudgetCounts counts{.budget = budget_state.budget,
                      .allowed = load_counter(counters.allowed),
                      .shadow_denied = load_counter(counters.shadow_denied),
                      .waited = load_counter(counters.waited),
                      .degraded = load_counter(counters.degraded),
                      .tokens_spent = static_cast<double>(counters.get_spent_tokens())};
  std::ranges::transform(counters.denied, counts.denied.begin(), load_counter);
  return counts;
}

MetricFamily make_gauge(std::string name, std::string help, auto value) {
  return {std::move(name), std::move(help), MetricType::kGauge, {{{}, static_cast<double>(value)}}};
}

MetricFamily make_counter(std::string name, std::string help, std::span<const BudgetCounts> budgets,
                          double BudgetCounts::* count) {
  MetricFamily family{std::move(name), std::move(help), MetricType::kCounter};
  for (const BudgetCounts& counts : budgets) {
    family.samples.push_back({{{"budget", counts.budget->name}}, counts.*count});
  }
  return family;
}

MetricFamily make_decision_counter(std::span<const BudgetCounts> budgets) {
  MetricFamily family{"allot_decisions_total", "Checks decided.", MetricType::kCounter};
  for (const BudgetCounts& counts : budgets) {
    const auto add = [&](const char* result, double value) {
      family.samples.push_back({{{"budget", counts.budget->name}, {"result", result}}, value});
    };
    add("allowed", counts.allowed);
    add("denied", std::reduce(counts.denied.begin(), counts.denied.end()));
    add("shadow_denied", counts.shadow_denied);
  }
  return family;
}

MetricFamily make_denial_counter(std::span<const BudgetCounts> budgets) {
  MetricFamily family{"allot_denials_total", "Checks denied.", MetricType::kCounter};
  for (const BudgetCounts& counts : budgets) {
    for (std::size_t i = 1; i < counts.denied.size(); ++i) {
      const std::string reason(runtime::get_reason_name(static_cast<DenyReason>(i)));
      family.samples.push_back(
          {{{"budget", counts.budget->name}, {"reason", reason}}, counts.denied[i]});
    }
  }
  return family;
}

}  // namespace

std::move_only_function<std::string() const> snapshot_metrics(const Agent& core) {
  std::vector<BudgetCounts> counts;
  counts.reserve(core.get_catalog().get_budgets().size());
  for (const auto& [name, budget_state] : core.get_catalog().get_budgets())
    counts.push_back(copy_budget_counts(*budget_state));
  return [budgets = std::move(counts), coordinator_up = core.is_coordinator_up(),
          store_mismatch = core.has_store_mismatch(), fleet_size = core.get_fleet_size(),
          round_trip_time = core.get_round_trip(),
          lease_request_latencies = core.get_lease_latencies(), sizes = core.get_sizes()] {
    return render_metrics(std::array{
        make_decision_counter(budgets), make_denial_counter(budgets),
        make_counter("allot_decisions_waited_total", "Checks that had to wait for the coordinator.",
                     budgets, &BudgetCounts::waited),
        make_counter("allot_decisions_degraded_total", "Checks decided by on_outage.", budgets,
                     &BudgetCounts::degraded),
        make_counter("allot_tokens_spent_total", "Tokens spent through this agent.", budgets,
                     &BudgetCounts::tokens_spent),
        make_gauge("allot_coordinator_up", "Whether the link to a coordinator works.",
                   coordinator_up),
        make_gauge("allot_store_mismatch",
                   "Whether a link is down because its coordinator has a different store.",
                   store_mismatch),
        make_gauge("allot_coordinator_round_trip_seconds", "The link's round trip.",
                   to_seconds(round_trip_time)),
        make_histogram("allot_ask_duration_seconds", "Time from a lease request to its grant.",
                       lease_request_latencies),
        make_gauge("allot_fleet_size", "Agents that an outage would divide budgets among.",
                   fleet_size),
        make_gauge("allot_keys", "Buckets in memory.", sizes.bucket_count),
        make_gauge("allot_parked_checks", "Checks waiting for the coordinator or for tokens.",
                   sizes.pending_count),
        make_gauge("allot_tickets", "Open tickets.", sizes.ticket_count)});
  };
}

}  // namespace allot::agent::api
