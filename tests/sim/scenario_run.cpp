#include "tests/sim/scenario_run.h"

#include <algorithm>
#include <numeric>

#include "tests/sim/check/reference_limiter.h"
#include "tests/sim/limit_history_builder.h"
#include "tests/sim/traffic.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kSampleCount = 120;
// With fewer checks, sampling noise moves an agent's admission ratio by several percent.
constexpr double kMinComparableChecks = 500;

struct Outcome {
  bool allowed = false;
  bool degraded = false;
  Duration wait_time{};
};

class ScenarioRun {
 public:
  ScenarioRun(const Scenario& scenario, std::uint64_t seed)
      : scenario_(scenario),
        simulation_(seed, scenario.agent_count, scenario.round_trip),
        arrivals_(generate_arrivals(scenario, simulation_.random)),
        outcomes_(arrivals_.size()) {
    simulation_.put_budget(scenario.budget);
    start_ = simulation_.get_time();
    ideal_history_ = bound_history_ = to_limit_history(scenario.budget, simulation_);
  }

  Simulation& get_simulation() { return simulation_; }
  void run();
  ScenarioResult compute_result();

 private:
  void schedule_churn();
  void schedule_limit_change(const Budget& changed);
  void send_check(std::size_t index);
  void record_decision(std::size_t index, const agent::Decision* decision);
  [[nodiscard]] check::Micros get_arrival_time(const Arrival& arrival) const {
    return (start_ + arrival.time_offset).time_since_epoch();
  }
  void compare_key(std::span<const std::uint32_t> checks, ScenarioResult& result) const;
  void compare_agents(ScenarioResult& result) const;

  const Scenario& scenario_;
  Simulation simulation_;
  std::vector<Arrival> arrivals_;
  std::vector<Outcome> outcomes_;
  Time start_;
  check::LimitHistory ideal_history_;  // A limit change applies at once.
  check::LimitHistory
      bound_history_;  // A limit change applies once the agents can have received it.
};

void ScenarioRun::schedule_churn() {
  for (std::int64_t period = 0; period * scenario_.churn_interval < scenario_.duration; ++period) {
    SimAgent& agent = simulation_.agents[get_stopped_agent(scenario_, period)];
    simulation_.events.schedule_at(start_ + period * scenario_.churn_interval,
                                   [&agent] { agent.stop(); });
    simulation_.events.schedule_at(start_ + (period + 1) * scenario_.churn_interval,
                                   [&agent] { agent.start(); });
  }
}

void ScenarioRun::schedule_limit_change(const Budget& changed) {
  const Time at = start_ + scenario_.change_at;
  for (check::LimitHistory* history : {&ideal_history_, &bound_history_})
    add_limit_interval(*history, changed, at);
  end_limit_intervals(ideal_history_, 1, at);
  end_limit_intervals(bound_history_, 1,
                      at + scenario_.round_trip + 4 * simulation_.coordinator.store_delay);
  simulation_.events.schedule_at(at, [this, &changed] {
    simulation_.coordinator.submit_operations({coordinator::PutBudget{changed}});
  });
}

void ScenarioRun::run() {
  if (scenario_.churn_interval > 0s) schedule_churn();
  if (scenario_.changed_budget) schedule_limit_change(*scenario_.changed_budget);
  for (std::size_t index = 0; index < arrivals_.size(); ++index) {
    simulation_.events.run_until(start_ + arrivals_[index].time_offset);
    send_check(index);
  }
  simulation_.run_for(500ms);  // Lets the last pending checks complete.
}

void ScenarioRun::send_check(std::size_t index) {
  const Arrival& arrival = arrivals_[index];
  SimAgent& agent = simulation_.agents[arrival.agent_index];
  if (!agent.is_accepting()) return;
  const std::string key = scenario_.budget.per_key ? std::to_string(arrival.key_index) : "";
  const agent::CheckItem item{.budget = scenario_.budget.name, .key = key, .cost = arrival.cost};
  const auto make_callback = [this, index] {
    return [this, index](const agent::Decision* decision) { record_decision(index, decision); };
  };
  if (const agent::Decision* decision = agent.check({.items = {&item, 1}}, make_callback))
    record_decision(index, decision);
}

void ScenarioRun::record_decision(std::size_t index, const agent::Decision* decision) {
  if (decision == nullptr) return;
  const Arrival& arrival = arrivals_[index];
  outcomes_[index] = {decision->allowed, decision->degraded,
                      simulation_.get_time() - start_ - arrival.time_offset};
  if (!decision->ticket) return;
  SimAgent& agent = simulation_.agents[arrival.agent_index];
  agent.schedule_action(arrival.hold_duration,
                        [&agent, ticket = *decision->ticket] { agent.settle(ticket, {}); });
}

void ScenarioRun::compare_key(std::span<const std::uint32_t> checks, ScenarioResult& result) const {
  check::ReferenceLimiter central(ideal_history_);
  std::map<std::uint32_t, check::ReferenceLimiter> split;
  std::vector<check::Admission> admissions;
  for (const std::uint32_t index : checks) {
    const Arrival& arrival = arrivals_[index];
    const Outcome& outcome = outcomes_[index];
    const check::Micros time = get_arrival_time(arrival);
    const double cost = arrival.cost.to_double();
    TokenSample& sample =
        result.samples[std::min(kSampleCount - 1, arrival.time_offset / result.sample_interval)];
    sample.offered += cost;
    if (outcome.allowed) sample.admitted += cost;
    if (central.try_admit(time, cost, arrival.hold_duration)) sample.reference += cost;
    auto& agent_limiter = split
                              .try_emplace(arrival.agent_index, ideal_history_,
                                           1 / static_cast<double>(scenario_.agent_count))
                              .first->second;
    if (agent_limiter.try_admit(time, cost, arrival.hold_duration))
      result.static_split_ratio += cost;
    if (outcome.allowed && !outcome.degraded) {
      admissions.push_back(
          {time, time + outcome.wait_time, cost, time + outcome.wait_time + arrival.hold_duration});
    }
  }
  result.excess =
      std::max(result.excess, check::compute_excess(bound_history_, std::move(admissions)));
}

void ScenarioRun::compare_agents(ScenarioResult& result) const {
  struct Counts {
    bool offered = false;
    bool served = false;
    double late_checks = 0;
    double late_allowed = 0;
  };
  std::vector<Counts> agents(scenario_.agent_count);
  for (std::size_t index = 0; index < arrivals_.size(); ++index) {
    Counts& counts = agents[arrivals_[index].agent_index];
    const bool late = arrivals_[index].time_offset >= scenario_.duration / 2;
    counts.offered = true;
    counts.served |= outcomes_[index].allowed;
    counts.late_checks += late ? 1 : 0;
    counts.late_allowed += late && outcomes_[index].allowed ? 1 : 0;
  }
  std::vector<double> admission_ratios;
  for (const Counts& counts : agents) {
    if (counts.offered && !counts.served) ++result.starved_agent_count;
    if (counts.late_allowed >= kMinComparableChecks / 5 &&
        counts.late_checks >= kMinComparableChecks)
      admission_ratios.push_back(counts.late_allowed / counts.late_checks);
  }
  if (!admission_ratios.empty())
    result.unfairness = std::ranges::max(admission_ratios) / std::ranges::min(admission_ratios);
}

ScenarioResult ScenarioRun::compute_result() {
  ScenarioResult result{.check_count = arrivals_.size(),
                        .sample_interval = scenario_.duration / kSampleCount};
  result.samples.resize(kSampleCount);
  std::vector<std::uint32_t> order(arrivals_.size());
  std::iota(order.begin(), order.end(), 0);
  const auto get_key_index = [&](std::uint32_t index) { return arrivals_[index].key_index; };
  if (scenario_.key_count > 1) std::ranges::stable_sort(order, {}, get_key_index);
  for (auto first = order.begin(); first != order.end();) {
    const auto last =
        std::ranges::upper_bound(first, order.end(), get_key_index(*first), {}, get_key_index);
    compare_key({first, last}, result);
    first = last;
  }
  compare_agents(result);
  TokenSample total;
  for (std::int64_t index = 0; index < kSampleCount; ++index) {
    TokenSample& sample = result.samples[index];
    const check::Micros middle =
        (start_ + result.sample_interval * (2 * index + 1) / 2).time_since_epoch();
    sample.limit = ideal_history_.get_max_limit(middle, middle) *
                   to_seconds(result.sample_interval) / to_seconds(ideal_history_.period);
    total = {total.offered + sample.offered, total.admitted + sample.admitted,
             total.reference + sample.reference};
  }
  // 0 / 0 counts as 1.
  const auto compute_ratio = [](double numerator, double denominator) {
    return denominator > 0 ? numerator / denominator : 1;
  };
  const auto local = std::ranges::count(outcomes_, 0us, &Outcome::wait_time);
  result.admitted_ratio = compute_ratio(total.admitted, total.reference);
  result.admitted_fraction = compute_ratio(total.admitted, total.offered);
  result.static_split_ratio = compute_ratio(result.static_split_ratio, total.reference);
  result.local_fraction =
      compute_ratio(static_cast<double>(local), static_cast<double>(result.check_count));
  result.lease_request_rate =
      static_cast<double>(simulation_.coordinator.get_core().get_totals().lease_request_count) /
      to_seconds(scenario_.duration) / static_cast<double>(scenario_.agent_count);
  return result;
}

}  // namespace

ScenarioResult run_scenario(const Scenario& scenario, std::uint64_t seed,
                            const std::function<void(Simulation&)>& prepare) {
  ScenarioRun scenario_run(scenario, seed);
  if (prepare) prepare(scenario_run.get_simulation());
  scenario_run.run();
  return scenario_run.compute_result();
}

}  // namespace allot::sim
