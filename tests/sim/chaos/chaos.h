#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tests/sim/simulation/simulation.h"

namespace allot::sim {

struct ChaosResult {
  std::vector<std::string> violations;      // The guarantees that were violated.
  std::map<std::string, int> fault_counts;  // By fault name.
  std::string event_log;                    // The configuration and the faults, as text.
};

enum class Topology : std::uint8_t { kStandalone, kCluster };

// Runs the budgets, traffic and faults that `seed` selects, then heals the faults and verifies
// recovery. `prepare` may inject a bug first.
ChaosResult run_chaos(std::uint64_t seed, Topology topology,
                      const std::function<void(Simulation&)>& prepare = {});

}  // namespace allot::sim
