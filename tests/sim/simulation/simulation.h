#pragma once

#include "tests/sim/simulation/fake_cluster_store.h"
#include "tests/sim/simulation/sim_agent.h"

namespace allot::sim {

// The number of coordinators that share a store. 0 selects one standalone coordinator.
enum class MemberCount : std::size_t {};

// Coordinators and agents on a virtual clock and network. The seed determines the whole run.
class Simulation {
 public:
  // Returns with every agent connected and the shards balanced.
  Simulation(std::uint64_t seed, std::size_t agent_count, Duration round_trip,
             std::int64_t max_drift_ppm = 0, MemberCount member_count = {});

  ~Simulation();

  [[nodiscard]] Time get_time() const { return events.get_time(); }
  void run_for(Duration duration) { events.run_until(get_time() + duration); }
  // Returns once the agents have received the update.
  void apply_operation(coordinator::CatalogOperation operation);
  void put_budget(const Budget& budget) { apply_operation(coordinator::PutBudget{budget}); }
  // Blocks the agent's messages in both directions.
  void block_traffic(std::size_t agent, Duration duration);

  // Both are the first coordinator if there is no other.
  SimCoordinator& pick_coordinator();
  SimCoordinator& get_owner(std::string_view budget, std::string_view key = {});

  EventQueue events;
  Random random;
  BugInjection bug_injection;
  std::optional<FakeClusterStore> store;  // The cluster's.
  SimCoordinatorList coordinators;
  SimCoordinator& coordinator;  // The first.
  std::deque<SimAgent> agents;

 private:
  SimCoordinatorList make_coordinators(MemberCount member_count);

  Duration round_trip_;
};

}  // namespace allot::sim
