#pragma once

#include <functional>

#include "tests/sim/scenario.h"
#include "tests/sim/simulation/simulation.h"

namespace allot::sim {

// Token counts of one sample interval.
struct TokenSample {
  double offered = 0;
  double admitted = 0;
  double reference = 0;
  double limit = 0;
};

struct ScenarioResult {
  std::size_t check_count = 0;
  double admitted_ratio = 0;      // Relative to one central limiter.
  double static_split_ratio = 0;  // The same for an even split between the agents.
  double admitted_fraction = 0;   // Relative to the tokens offered.
  double excess = 0;              // Tokens, in the worst window of any key.
  double local_fraction = 0;      // Checks that were decided without waiting.
  // The ratio of the highest to the lowest admission probability of the hot agents, over the second
  // half of the run.
  double unfairness = 1;
  std::size_t starved_agent_count = 0;  // Agents that had checks and admitted none.
  double lease_request_rate = 0;        // For each agent.
  Duration sample_interval{};
  std::vector<TokenSample> samples;
};

// Runs `scenario` in a new Simulation. `prepare` may schedule faults first.
ScenarioResult run_scenario(const Scenario& scenario, std::uint64_t seed,
                            const std::function<void(Simulation&)>& prepare = {});

}  // namespace allot::sim
