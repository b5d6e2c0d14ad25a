#include "tests/sim/simulation/simulation.h"

#include <spdlog/spdlog.h>

#include "common/process/log.h"
#include "coordinator/cluster/shard_balancer.h"
#include "tests/sim/simulation/sim_cluster_coordinator.h"
#include "tests/sim/simulation/sim_standalone_coordinator.h"

namespace allot::sim {

using namespace std::chrono_literals;

Simulation::Simulation(std::uint64_t seed, std::size_t agent_count, Duration round_trip,
                       std::int64_t max_drift_ppm, MemberCount member_count)
    : random(seed),
      coordinators(make_coordinators(member_count)),
      coordinator(*coordinators.front()),
      round_trip_(round_trip) {
  spdlog::set_level(spdlog::level::off);
  get_logger().set_level(spdlog::level::off);
  for (const auto& each : coordinators) each->start();
  if (store) run_for(coordinator::kRebalanceDelay + 500ms);
  for (std::size_t n = 0; n < agent_count; ++n) {
    SimAgent& agent =
        agents.emplace_back(events, random, coordinators, "agent" + std::to_string(n));
    agent.network_path.upstream =
        agent.network_path.downstream = {.delay = round_trip * 9 / 20, .jitter = round_trip / 10};
    agent.drift_ppm = random.next_in_range(-max_drift_ppm, max_drift_ppm);
    agent.start();
  }
  run_for((store ? 10 : 5) * round_trip + 5ms);
}

// Closing a coordinator's sockets uses the agents' network paths, so it must come first.
Simulation::~Simulation() {
  for (const auto& each : coordinators) each->kill();
}

SimCoordinatorList Simulation::make_coordinators(MemberCount member_count) {
  SimCoordinatorList created;
  if (member_count == MemberCount()) {
    created.push_back(
        std::make_unique<SimStandaloneCoordinator>(events, random, bug_injection, "standalone"));
    return created;
  }
  store.emplace(events, random);
  while (MemberCount{created.size()} < member_count) {
    created.push_back(std::make_unique<SimClusterCoordinator>(
        events, random, bug_injection, "member" + std::to_string(created.size()), *store));
  }
  return created;
}

SimCoordinator& Simulation::pick_coordinator() {
  return store ? *coordinators[random.next_bits() % coordinators.size()] : coordinator;
}

SimCoordinator& Simulation::get_owner(std::string_view budget, std::string_view key) {
  const auto found = std::ranges::find_if(
      coordinators, [&](const auto& each) { return each->owns_bucket(budget, key); });
  return found == coordinators.end() ? coordinator : **found;
}

void Simulation::apply_operation(coordinator::CatalogOperation operation) {
  coordinator.submit_operations({std::move(operation)});
  run_for(2 * round_trip_ + (store ? 24 : 4) * coordinator.store_delay);
}

void Simulation::block_traffic(std::size_t agent, Duration duration) {
  NetworkPath& path = agents[agent].network_path;
  path.upstream.blocked_until = path.downstream.blocked_until = get_time() + duration;
}

}  // namespace allot::sim
