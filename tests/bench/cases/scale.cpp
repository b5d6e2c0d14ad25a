#include <unistd.h>

#include <format>
#include <random>

#include "tests/bench/cases/cases.h"
#include "tests/bench/in_process_agent_pool.h"
#include "tests/bench/system_under_test.h"

namespace allot::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kAgents = 1000;
constexpr std::size_t kBudgetsPerAgent = 10;
constexpr std::size_t kKeysPerBudget = 1000;
constexpr std::size_t kBatch = 250;
constexpr int kTurnsPerSecond = 5;  // Of each agent, for sizing.

std::string make_key(std::size_t n) { return std::format("key{:012}", n); }

// A real coordinator whose buckets are all persisted, and an agent pool that has used every key.
class LargeFleet {
 public:
  explicit LargeFleet(std::size_t agents)
      : agent_count_(agents), budget_count_(agents * kBudgetsPerAgent) {
    add_budgets();
    const double before = read_resident_bytes(get_coordinator_pid());
    agent_pool_.emplace(fleet_->coordinator.get_url(), agent_count_);
    bytes_per_agent_ =
        (read_resident_bytes(get_coordinator_pid()) - before) / static_cast<double>(agent_count_);
    use_every_key();
    verify_metrics();
  }

  // Batches of checks on random keys of random budgets.
  Measurement measure(int seconds) {
    const double agents_before = read_cpu_seconds(getpid());
    Measurement measurement =
        measure(std::size_t{6000} * seconds, {}, [this](auto agent, auto check) {
          for (std::size_t n = 0; n < kBatch; ++n) {
            check(get_budget_name(agent, random_()), make_key(random_() % kKeysPerBudget));
          }
        });
    measurement.cpu_seconds =
        read_cpu_seconds(getpid()) - agents_before + measurement.coordinator_cpu_seconds;
    verify_metrics();
    return measurement;
  }

  ResultRows measure_sizing(int seconds) {
    const Measurement idle = measure_paced(seconds, [](auto, auto) {});
    const Measurement cold =
        measure_paced(seconds, [this](auto, auto check) { check("cold", make_key(random_())); });
    const Measurement hot = measure_paced(seconds, [](auto, auto check) {
      for (int n = 0; n < 100 / kTurnsPerSecond; ++n) check("hot", "");
    });
    // In microseconds a second.
    const auto get_cpu_us_per_agent = [this](const Measurement& measurement) {
      return 1e6 * measurement.coordinator_cpu_seconds / measurement.seconds /
             static_cast<double>(agent_count_);
    };
    const double cold_rate = cold.decision_count / cold.seconds / static_cast<double>(agent_count_);
    const std::string label = "That coordinator: ";
    const double idle_cpu_us = get_cpu_us_per_agent(idle);
    return {{label + "memory for each agent", bytes_per_agent_ / 1000, "kB"},
            {label + "each idle agent, including its fraction of the sweep", idle_cpu_us,
             "µs CPU a second"},
            {label + "each hot bucket at each agent", get_cpu_us_per_agent(hot) - idle_cpu_us,
             "µs CPU a second"},
            {label + "an unbatched cold check",
             (get_cpu_us_per_agent(cold) - idle_cpu_us) / cold_rate, "µs CPU"}};
  }

 private:
  pid_t get_coordinator_pid() { return fleet_->coordinator.get_process().get_pid(); }

  // Returns the name of the `n`th budget that `agent` retains.
  [[nodiscard]] std::string get_budget_name(std::size_t agent, std::size_t n) const {
    return std::to_string(
        (n * InProcessAgentPool::kBudgetStride + agent % InProcessAgentPool::kBudgetStride) %
        budget_count_);
  }

  void add_budgets() {
    test::Json budgets{{"hot", {{"limit", 1'000'000'000}}},
                       {"cold", {{"limit", 100}, {"per_key", true}}}};
    for (std::size_t n = 0; n < budget_count_; ++n) {
      budgets[std::to_string(n)] = {{"limit", 500}, {"per", "30d"}, {"per_key", true}};
    }
    apply_budgets_file(*fleet_, write_budgets_file(*fleet_, budgets));
  }

  void use_every_key() {
    std::array<std::size_t, InProcessAgentPool::kBudgetStride> used{};
    agent_pool_->run_round_robin(
        budget_count_ * kKeysPerBudget / kBatch, {}, [&](auto agent, auto check) {
          std::size_t& next = used[agent % InProcessAgentPool::kBudgetStride];
          for (std::size_t n = 0; n < kBatch; ++n, ++next) {
            check(get_budget_name(agent, next / kKeysPerBudget), make_key(next % kKeysPerBudget));
          }
        });
  }

  Measurement measure(std::size_t turns, Duration interval,
                      const InProcessAgentPool::AgentCallback& turn) {
    const double before = read_cpu_seconds(get_coordinator_pid());
    const Stopwatch stopwatch;
    return {.decision_count = agent_pool_->run_round_robin(turns, interval, turn),
            .seconds = stopwatch.get_seconds(),
            .coordinator_cpu_seconds = read_cpu_seconds(get_coordinator_pid()) - before};
  }

  // Spaces the turns evenly, and measures after a 3 s warm-up.
  Measurement measure_paced(int seconds, const InProcessAgentPool::AgentCallback& turn) {
    const std::size_t turns = agent_count_ * kTurnsPerSecond;
    const Duration interval = Duration(1s) / turns;
    measure(3 * turns, interval, turn);
    return measure(3 * turns * seconds, interval, turn);
  }

  void verify_metrics() const {
    const double agents = fleet_->coordinator.read_metric("allot_agents");
    const double keys = fleet_->coordinator.read_metric("allot_keys");
    require_true(agents == static_cast<double>(agent_count_) &&
                     keys == static_cast<double>(budget_count_ * kKeysPerBudget),
                 std::format("the coordinator has {} agents and {} keys", agents, keys));
  }

  std::size_t agent_count_;
  std::size_t budget_count_;
  std::unique_ptr<test::StandaloneDeployment> fleet_ = start_coordinator();
  std::optional<InProcessAgentPool> agent_pool_;
  std::mt19937 random_;
  double bytes_per_agent_ = 0;
};

}  // namespace

ResultRows benchmark_scale(int seconds) {
  const Measurement tenth = LargeFleet(kAgents / 10).measure(seconds);
  LargeFleet full(kAgents);
  ResultRows rows{make_cpu_row("10 million keys, 10,000 budgets, 1,000 connected agents",
                               full.measure(seconds), "a tenth of each", tenth,
                               make_ratio_target(2))};
  std::ranges::copy(full.measure_sizing(seconds), std::back_inserter(rows));
  return rows;
}

}  // namespace allot::bench
