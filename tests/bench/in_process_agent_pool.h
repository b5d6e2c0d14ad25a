#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/base/units.h"

namespace allot::bench {

// Many agents in this process, on one thread. Each is the real core with its own link, and receives
// the full catalog. So that a thousand fit in memory, each retains a budget with a numeric name
// only if that number equals the agent's index modulo kBudgetStride.
class InProcessAgentPool {
 public:
  static constexpr std::size_t kBudgetStride = 10;

  // Waits until all agents are ready.
  InProcessAgentPool(const std::string& coordinator_url, std::size_t agent_count);
  ~InProcessAgentPool();

  // Submits a check at one agent. The checks of one turn share a frame, as in one loop iteration.
  using CheckFunction = std::function_ref<void(std::string_view budget, std::string_view key)>;
  using AgentCallback = std::function<void(std::size_t agent, CheckFunction check)>;
  // Calls `turn` `turns` times, round-robin over the agents, `interval` apart or as fast as they
  // are answered. Returns the number of checks. Throws if one was denied or degraded.
  double run_round_robin(std::size_t turns, Duration interval, const AgentCallback& turn);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace allot::bench
