#pragma once

#include <gtest/gtest.h>

#include "tests/sim/simulation/simulation.h"

namespace allot::sim {

// A copy of a decision that owns its strings.
struct RecordedDecision {
  bool completed = false;
  agent::CheckError error = agent::CheckError::kNone;
  bool allowed = false;
  bool degraded = false;
  bool shadow_denied = false;
  std::optional<agent::Ticket> ticket;
  std::string budget;
  agent::ItemDecision item_decision;
  Time decided_at;
};

// A limit of 3 for the keys "0", "1" and so on of the budget "b".
coordinator::OverrideUpdates make_overrides(int count);

// A Simulation with helpers for tests.
class SimulatorFixture : public Simulation {
 public:
  explicit SimulatorFixture(std::size_t agent_count, std::uint64_t seed = 1,
                            MemberCount member_count = {})
      : Simulation(seed, agent_count, std::chrono::milliseconds(1), 0, member_count) {}

  // The fields are JSON, as in the API.
  void put_budget(const std::string& name, const std::string& fields);

  // Returns at once. The result is filled in when the check is decided.
  std::shared_ptr<RecordedDecision> send_check(std::size_t agent,
                                               std::vector<agent::CheckItem> items,
                                               agent::Check options = {});
  RecordedDecision wait_for_decision(const std::shared_ptr<RecordedDecision>& reply);
  RecordedDecision check(std::size_t agent, const agent::CheckItem& item,
                         agent::Check options = {}) {
    return wait_for_decision(send_check(agent, {item}, options));
  }
  // Makes `count` sequential checks, round-robin over the running agents. Returns the number
  // allowed.
  int count_allowed_checks(int count, const agent::CheckItem& item);
  // Makes one check on each of the keys "0", "1" and so on, all at once at the first agent.
  int count_allowed_keys(int keys, agent::CheckItem item);

  // Offers agent n `rates[n]` checks per second. Returns each agent's admitted checks per second.
  std::vector<double> run_offered_load(const agent::CheckItem& item,
                                       const std::vector<double>& rates, Duration duration);
  double measure_allowed_rate(const agent::CheckItem& item, const std::vector<double>& rates,
                              Duration duration);

  agent::CheckError settle(std::size_t agent, const RecordedDecision& reply, std::int64_t cost);
  std::uint64_t count_lease_requests() {
    return coordinator.get_core().get_totals().lease_request_count;
  }
  void restart_coordinator(bool clean);

 private:
  std::size_t next_agent_index_ = 0;
};

}  // namespace allot::sim
