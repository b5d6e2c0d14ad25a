#include "tests/sim/chaos/chaos.h"

#include <format>

#include "tests/sim/chaos/chaos_workload.h"
#include "tests/sim/chaos/fault_injector.h"
#include "tests/sim/chaos/usage_audit.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFaultDuration = 12s;
constexpr double kChecksPerSecond = 150;
constexpr std::int64_t kMaxDriftPpm = 1'000'000 / kDriftDivisor - 10;

Simulation make_simulation(std::uint64_t seed, Topology topology) {
  Random random(~seed);
  constexpr std::array<Duration, 3> kRoundTrips{1ms, 5ms, 40ms};
  const auto agent_count = static_cast<std::size_t>(random.next_in_range(2, 5));
  const Duration round_trip = kRoundTrips[random.next_bits() % kRoundTrips.size()];
  const auto member_count =
      static_cast<std::size_t>(topology == Topology::kCluster ? random.next_in_range(1, 4) : 0);
  return {seed, agent_count, round_trip, kMaxDriftPpm, MemberCount{member_count}};
}

class ChaosRun {
 public:
  ChaosRun(std::uint64_t seed, Topology topology)
      : simulation_(make_simulation(seed, topology)),
        workload_(simulation_, budgets_),
        audit_(simulation_) {
    for (const char* name : {"first", "second"})
      result_.event_log += budgets_.emplace_back(name, simulation_).describe_budget() + "\n";
    result_.event_log += std::format("{} coordinators, {} agents, {} us each way\n",
                                     simulation_.coordinators.size(), simulation_.agents.size(),
                                     simulation_.agents[0].network_path.upstream.delay.count());
  }

  Simulation& get_simulation() { return simulation_; }

  ChaosResult run() {
    Time healed_at = simulation_.get_time() + kFaultDuration;
    schedule_faults(simulation_, budgets_, healed_at, result_);
    // The session of a member that was killed last has yet to expire.
    if (simulation_.store) healed_at += coordinator::kMemberSessionTtl + 600ms;
    run_random_workload(healed_at + 1100ms + 2s);
    // A member that stops cleanly causes no outage.
    require(workload_.outage_check_count > 0 || simulation_.store,
            "no check was made during an outage");
    for (SimAgent& agent : simulation_.agents)
      require(agent.get_core().is_coordinator_up(), "an agent did not rejoin within 2 s");
    run_random_workload(healed_at + kLeaseTtl + 2 * kReportInterval);
    simulation_.run_for(1100ms);  // Lets pending checks and tickets expire.
    verify_recovery();
    verify_idle_state();
    verify_shard_balance();
    audit_.verify_usage(result_.violations);
    std::uint64_t restart_count = 0;
    for (const SimAgent& agent : simulation_.agents)
      restart_count += agent.get_incarnation_count() - 1;
    for (const BudgetUnderTest& budget : budgets_)
      budget.verify_guarantees(restart_count, result_.violations);
    require(workload_.max_latency <= 300ms, "a check waited more than 300 ms");
    return std::move(result_);
  }

 private:
  void require(bool condition, std::string message) {
    if (!condition) result_.violations.push_back(std::move(message));
  }

  // Most checks go to one agent, which changes occasionally.
  void run_random_workload(Time end) {
    Random& random = simulation_.random;
    while (simulation_.get_time() < end) {
      simulation_.run_for(clamp_to_duration(random.next_exponential() / kChecksPerSecond));
      if (random.next_bool(0.06))
        audit_.make_operation(random.next_bits() % simulation_.agents.size());
      if (random.next_bool(0.002)) ++hot_agent_;
      workload_.send_random_check((random.next_bool(0.6) ? hot_agent_ : random.next_bits()) %
                                  simulation_.agents.size());
    }
  }

  // Under overload, the first budget must admit its rate again, with no degraded decision.
  void verify_recovery() {
    constexpr Duration kOverloadDuration = 2s;
    BudgetUnderTest& budget = budgets_.front();
    const coordinator::Usage usage = budget.get_usage();
    const double rate = usage.limit.get_rate_per_second();
    const bool measurable = usage.limit.kind == Kind::kTokenBucket && rate >= 10 &&
                            usage.limit.capacity.to_double() >= rate / 2;
    const std::size_t degraded = workload_.degraded_count;
    double admitted = 0;
    for (const Time end = simulation_.get_time() + kOverloadDuration;
         simulation_.get_time() < end;) {
      simulation_.run_for(
          clamp_to_duration(simulation_.random.next_exponential() / (measurable ? 4 * rate : 20)));
      workload_.send_simple_check(simulation_.random.next_bits() % simulation_.agents.size(),
                                  budget, Tokens(1),
                                  [&](bool allowed) { admitted += allowed ? 1 : 0; });
    }
    simulation_.run_for(300ms);
    require(workload_.degraded_count == degraded, "a reply was degraded a lease after the faults");
    // Debt, and partly refilled tokens at each agent, reduce the expected count.
    const double debt = std::max(0.0, (usage.used - usage.limit.capacity).to_double());
    const double expected = 0.75 * rate * to_seconds(kOverloadDuration) - debt -
                            2 * static_cast<double>(simulation_.agents.size());
    require(!measurable || admitted >= expected,
            std::format("{} were admitted after the faults, expected {:g}", admitted, expected));
  }

  // Without traffic, all leases must be released, and one check can spend all remaining tokens.
  void verify_idle_state() {
    simulation_.run_for(kLeaseTtl + 4s);
    require(workload_.pending_count == 0, "a check was never decided");
    for (SimAgent& agent : simulation_.agents) {
      require(
          agent.get_core().get_sizes().pending_count + agent.get_core().get_sizes().ticket_count ==
              0,
          "an agent kept a check or a ticket");
    }
    for (BudgetUnderTest& budget : budgets_) {
      const coordinator::Usage usage = budget.get_usage();
      require(usage.holders.empty(), budget.get_budget().name + " still has leases");
      if (!usage.remaining || budget.get_budget().enforcement == Enforcement::kLocal) continue;
      workload_.send_simple_check(0, budget, usage.remaining, [&](bool allowed) {
        require(allowed, budget.get_budget().name + " denied its remaining tokens");
      });
      simulation_.run_for(300ms);
    }
  }

  void verify_shard_balance() {
    const int min_shard_count = static_cast<int>(kShardCount / simulation_.coordinators.size());
    for (const auto& member : simulation_.coordinators) {
      const int shard_count = member->is_accepting() ? member->get_core().get_shards().size() : 0;
      require(shard_count == min_shard_count || shard_count == min_shard_count + 1,
              std::format("{} ended with {} shards", member->get_url(), shard_count));
      require(!member->has_pending_operations(), "a catalog request never completed");
    }
  }

  Simulation simulation_;
  std::deque<BudgetUnderTest> budgets_;
  ChaosWorkload workload_;
  UsageAudit audit_;
  ChaosResult result_;
  std::uint64_t hot_agent_ = 0;
};

}  // namespace

ChaosResult run_chaos(std::uint64_t seed, Topology topology,
                      const std::function<void(Simulation&)>& prepare) {
  ChaosRun run(seed, topology);
  if (prepare) prepare(run.get_simulation());
  return run.run();
}

}  // namespace allot::sim
