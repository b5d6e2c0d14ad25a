#pragma once

#include "tests/sim/scenario.h"
#include "tests/sim/simulation/event_queue.h"

namespace allot::sim {

struct Arrival {
  Duration time_offset{};  // Since the start.
  std::uint32_t agent_index = 0;
  std::uint32_t key_index = 0;
  Tokens cost;
  Duration hold_duration{};
};

// In order of time.
std::vector<Arrival> generate_arrivals(const Scenario& scenario, Random& random);

// With churn, agents are stopped in round-robin order for one period each, and get no traffic until
// they have restarted.
std::size_t get_stopped_agent(const Scenario& scenario, std::int64_t period);

}  // namespace allot::sim
