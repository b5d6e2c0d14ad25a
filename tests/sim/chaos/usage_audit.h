#pragma once

#include <map>

#include "tests/sim/simulation/simulation.h"

namespace allot::sim {

// Makes charges, reservations, peeks, denied checks and limit changes during a fault run, on
// budgets that hardly refill, and verifies that each key's final usage counts each operation
// exactly once.
class UsageAudit {
 public:
  // Creates its budgets, so `simulation` must have no active fault.
  explicit UsageAudit(Simulation& simulation);

  void make_operation(std::size_t agent);
  // The simulation must be idle, with no active fault.
  void verify_usage(std::vector<std::string>& violations);

 private:
  // The bounds differ only by operations that an agent's crash or a lost grant left in doubt.
  struct UsageRange {
    std::int64_t min = 0;
    std::int64_t max = 0;
  };

  void make_charge(SimAgent& sim_agent, std::string_view budget, UsageRange& range);
  void make_check_without_spending(SimAgent& sim_agent);
  void make_reservation(SimAgent& sim_agent);
  void schedule_settlement(SimAgent& sim_agent, agent::Ticket ticket, UsageRange& range);
  void change_override();

  Simulation& simulation_;
  std::map<std::string, UsageRange> metered_keys_;
  UsageRange debt_;
};

}  // namespace allot::sim
