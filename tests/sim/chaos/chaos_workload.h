#pragma once

#include "tests/sim/chaos/budget_under_test.h"

namespace allot::sim {

// Sends every kind of check to the budgets under test, and records the admitted ones.
class ChaosWorkload {
 public:
  ChaosWorkload(Simulation& simulation, std::deque<BudgetUnderTest>& budgets)
      : simulation_(simulation), budgets_(budgets) {}

  void send_random_check(std::size_t agent);
  // Checks the first key of `budget`, with no options. `done` receives whether it was allowed.
  void send_simple_check(std::size_t agent, BudgetUnderTest& budget, Tokens cost,
                         std::function<void(bool)> done);

  std::size_t pending_count = 0;
  std::size_t degraded_count = 0;
  std::size_t outage_check_count = 0;
  // Of checks without `max_wait`, at agents that were not paused meanwhile.
  Duration max_latency{};

 private:
  struct CheckRequest {
    std::size_t agent_index = 0;
    Time arrived_at;
    std::uint64_t pause_count = 0;
    agent::Check check;
    std::vector<agent::CheckItem> items;
    std::vector<std::pair<BudgetUnderTest*, std::size_t>> buckets;
    std::function<void(bool)> on_done;
  };
  using RecordRefs = std::vector<std::pair<BudgetUnderTest*, std::size_t>>;

  void add_item(CheckRequest& request, BudgetUnderTest& budget);
  void send_request(const std::shared_ptr<CheckRequest>& request);
  void handle_decision(const CheckRequest& request, const agent::Decision* decision);
  void schedule_settlement(const CheckRequest& request, agent::Ticket ticket,
                           const RecordRefs& records);

  Simulation& simulation_;
  std::deque<BudgetUnderTest>& budgets_;
};

}  // namespace allot::sim
