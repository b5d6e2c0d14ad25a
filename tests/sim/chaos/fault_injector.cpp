#include "tests/sim/chaos/fault_injector.h"

#include <format>

namespace allot::sim {
namespace {

using namespace std::chrono_literals;

// Each fault method returns the fault's name, or an empty string if it does not apply.
struct FaultInjector {
  Simulation& simulation;
  std::deque<BudgetUnderTest>& budgets;
  SimAgent& agent;
  BudgetUnderTest& budget;
  Duration duration;
  SimCoordinator* target = nullptr;  // Chosen at injection time.

  [[nodiscard]] Time get_end_time() const { return simulation.get_time() + duration; }
  void block_channel(ChannelConfig& config) const {
    config.blocked_until = std::max(config.blocked_until, get_end_time());
  }
  [[nodiscard]] bool has_kind(Kind kind) const {
    return std::ranges::any_of(
        budgets, [&](const BudgetUnderTest& each) { return each.get_budget().kind == kind; });
  }

  [[nodiscard]] std::string partition_agent() const {
    block_channel(agent.network_path.upstream);
    block_channel(agent.network_path.downstream);
    return "partition";
  }
  [[nodiscard]] std::string partition_one_way() const {
    block_channel(simulation.random.next_bool(0.5) ? agent.network_path.upstream
                                                   : agent.network_path.downstream);
    return "one-way partition";
  }
  [[nodiscard]] std::string isolate_coordinator() const {
    for (SimAgent& each : simulation.agents) each.block_traffic(*target, get_end_time());
    return "coordinator isolated from agents";
  }
  [[nodiscard]] std::string delay_messages() const {
    agent.network_path.upstream.late_probability = agent.network_path.downstream.late_probability =
        0.2;
    simulation.events.schedule_at(get_end_time(), [&path = agent.network_path] {
      path.upstream.late_probability = path.downstream.late_probability = 0;
    });
    return "delay";
  }
  [[nodiscard]] std::string drop_connections() const {
    // Repeated, so that the link flaps.
    for (int n = 0; n < 4; ++n)
      simulation.events.schedule_after(duration * n / 4,
                                       [&process = agent] { process.drop_connections(); });
    return "lost connection";
  }
  [[nodiscard]] std::string pause_agent() const {
    agent.pause(duration);
    return "agent paused";
  }
  [[nodiscard]] std::string pause_coordinator() const {
    target->pause(duration);
    return "coordinator paused";
  }
  [[nodiscard]] std::string restart_agent() const {
    const bool clean = simulation.random.next_bool(0.4);
    clean ? agent.stop() : agent.kill();
    simulation.events.schedule_at(
        get_end_time(), [&process = agent, keep_catalog = simulation.random.next_bool(0.7)] {
          process.start(keep_catalog);
        });
    return clean ? "agent stopped" : "agent killed";
  }
  [[nodiscard]] std::string restart_coordinator() const {
    const bool clean = simulation.random.next_bool(0.3);
    // A reboot shifts the periods of a sliding window, which the checker does not know.
    const bool reboot = simulation.random.next_bool(0.3) && !has_kind(Kind::kSlidingWindow);
    clean ? target->stop() : target->kill();
    simulation.events.schedule_at(get_end_time(), [&process = *target, reboot] {
      reboot ? process.reboot() : process.start();
    });
    return clean ? "coordinator stopped" : "coordinator killed";
  }
  [[nodiscard]] std::string fail_store() const {
    target->store_fails_until = std::max(target->store_fails_until, get_end_time());
    return "store failing";
  }
  [[nodiscard]] std::string slow_down_store() const {
    target->store_delay = simulation.random.next_in_range(20ms, 400ms);
    simulation.events.schedule_at(get_end_time(),
                                  [&process = *target] { process.store_delay = 400us; });
    return "store slow";
  }
  [[nodiscard]] std::string step_wall_clock() const {
    if (has_kind(Kind::kFixedWindow)) return {};  // Its windows are meant to follow the wall clock.
    target->wall_offset += simulation.random.next_bool(0.5) ? 1h : -1h;
    return "wall clock step";
  }
  [[nodiscard]] std::string change_limit() const { return budget.change_limit(); }
  [[nodiscard]] std::string change_override() const { return budget.change_override(); }
  [[nodiscard]] std::string reset_usage() const {
    return simulation.random.next_bool(0.4) ? budget.reset_usage() : "";
  }

  [[nodiscard]] std::string block_one_link() const {
    agent.block_traffic(*target, get_end_time());
    return "one link blocked";
  }
  [[nodiscard]] std::string stop_with_outstanding_leases() const {
    static_cast<void>(partition_agent());
    target->stop();
    simulation.events.schedule_at(get_end_time(), [&process = *target] { process.start(); });
    return "coordinator stopped with outstanding leases";
  }
  // One coordinator and one agent on one side, and the store and all the rest on the other.
  [[nodiscard]] std::string split_network() const {
    static_cast<void>(fail_store());
    for (SimAgent& each : simulation.agents) {
      for (const auto& process : simulation.coordinators) {
        if ((&each == &agent) != (process.get() == target))
          each.block_traffic(*process, get_end_time());
      }
    }
    return "network split";
  }
  [[nodiscard]] std::string isolate_from_all() const {
    static_cast<void>(fail_store() + isolate_coordinator());
    return "coordinator isolated from agents and store";
  }
  [[nodiscard]] std::string lose_quorum() const {
    simulation.store->lose_quorum(duration);
    return "quorum lost";
  }
  [[nodiscard]] std::string revoke_session() const {
    for (const coordinator::MemberSession& session :
         std::vector(simulation.store->get_cluster_state().sessions)) {
      if (session.url == target->get_url() && simulation.store->is_available())
        simulation.store->end_session(session.id);
    }
    return "session revoked";
  }
};

constexpr std::array kFaults{&FaultInjector::isolate_coordinator,
                             &FaultInjector::restart_coordinator,
                             &FaultInjector::partition_agent,
                             &FaultInjector::partition_agent,
                             &FaultInjector::partition_one_way,
                             &FaultInjector::delay_messages,
                             &FaultInjector::drop_connections,
                             &FaultInjector::pause_agent,
                             &FaultInjector::pause_coordinator,
                             &FaultInjector::restart_agent,
                             &FaultInjector::restart_coordinator,
                             &FaultInjector::fail_store,
                             &FaultInjector::slow_down_store,
                             &FaultInjector::step_wall_clock,
                             &FaultInjector::change_limit,
                             &FaultInjector::change_override,
                             &FaultInjector::reset_usage,
                             &FaultInjector::block_one_link,
                             &FaultInjector::split_network,
                             &FaultInjector::split_network,
                             &FaultInjector::stop_with_outstanding_leases,
                             &FaultInjector::stop_with_outstanding_leases,
                             &FaultInjector::isolate_from_all,
                             &FaultInjector::lose_quorum,
                             &FaultInjector::revoke_session,
                             &FaultInjector::pause_coordinator,
                             &FaultInjector::restart_coordinator,
                             &FaultInjector::restart_coordinator};
// The first kOutageFaultCount always cause an outage. The last kClusterFaultCount need a cluster.
constexpr std::int64_t kOutageFaultCount = 2;
constexpr std::int64_t kClusterFaultCount = 11;

}  // namespace

void schedule_faults(Simulation& simulation, std::deque<BudgetUnderTest>& budgets, Time end,
                     ChaosResult& result) {
  Random& random = simulation.random;
  const Time start = simulation.get_time();
  Time at = end;
  for (std::int64_t n = random.next_in_range(1, 12); n > 0; --n) {
    const bool forces_outage = n == 1;
    // Overlapping faults expose the most bugs.
    const Duration overlap_delay = random.next_in_range(0ms, random.next_bool(0.5) ? 20ms : 1s);
    at = at + overlap_delay < end - 3s && random.next_bool(0.5)
             ? at + overlap_delay
             : start + random.next_in_range(500ms, end - start - 3s);
    const Duration max_duration = random.next_bool(0.5) ? 7s : forces_outage ? 1500ms : 300ms;
    FaultInjector injector{
        simulation, budgets, simulation.agents[random.next_bits() % simulation.agents.size()],
        budgets[random.next_bits() % budgets.size()],
        std::min(random.next_in_range(forces_outage ? 1400ms : 1ms, max_duration), end - at)};
    const std::int64_t fault_count =
        std::ssize(kFaults) - (simulation.store ? 0 : kClusterFaultCount);
    const auto fault =
        kFaults[random.next_in_range(0, (forces_outage ? kOutageFaultCount : fault_count) - 1)];
    simulation.events.schedule_at(at, [injector, fault, &result, start]() mutable {
      const bool at_owner = !injector.simulation.store || injector.simulation.random.next_bool(0.6);
      injector.target =
          at_owner ? &injector.budget.get_owner() : &injector.simulation.pick_coordinator();
      const std::string name = (injector.*fault)();
      if (name.empty()) return;
      ++result.fault_counts[name];
      const auto index =
          std::ranges::find_if(injector.simulation.agents,
                               [&](auto& each) { return &each == &injector.agent; }) -
          injector.simulation.agents.begin();
      result.event_log += std::format(
          "{:7.3f} s  {} ({:.3f} s, agent{}, {}, {})\n",
          to_seconds(injector.simulation.get_time() - start), name, to_seconds(injector.duration),
          index, injector.target->get_url(), injector.budget.get_budget().name);
    });
  }
  // A process that was slow to stop may have missed its scheduled restart.
  for (const Duration delay : {0ms, 1100ms}) {
    simulation.events.schedule_at(end + delay, [&simulation] {
      for (const auto& process : simulation.coordinators) process->start();
      for (SimAgent& agent : simulation.agents) agent.start();
    });
  }
}

}  // namespace allot::sim
