#include "tests/unit/core/simulator_fixture.h"

#include <numeric>

#include "common/budget/serialization.h"

namespace allot::sim {

using namespace std::chrono_literals;

coordinator::OverrideUpdates make_overrides(int count) {
  coordinator::OverrideUpdates updates;
  for (int n = 0; n < count; ++n) updates.push_back({"b", std::to_string(n), LimitSpec{Tokens(3)}});
  return updates;
}

void SimulatorFixture::put_budget(const std::string& name, const std::string& fields) {
  Simulation::put_budget(parse_budget_json(name, fields));
}

std::shared_ptr<RecordedDecision> SimulatorFixture::send_check(std::size_t agent,
                                                               std::vector<agent::CheckItem> items,
                                                               agent::Check options) {
  auto reply = std::make_shared<RecordedDecision>();
  auto record_decision = [this, reply](const agent::Decision* decision) {
    if (decision == nullptr) return;
    *reply = {.completed = true, .error = decision->error, .decided_at = get_time()};
    if (decision->error != agent::CheckError::kNone) return;
    const agent::ItemDecision& item_decision = decision->items[decision->primary_item_index];
    *reply = {true,
              decision->error,
              decision->allowed,
              decision->degraded,
              decision->shadow_denied,
              decision->ticket,
              std::string(item_decision.budget),
              item_decision,
              get_time()};
  };
  options.items = items;
  record_decision(agents[agent].check(options, [&] { return record_decision; }));
  return reply;
}

RecordedDecision SimulatorFixture::wait_for_decision(
    const std::shared_ptr<RecordedDecision>& reply) {
  for (const Time end = get_time() + 70s; !reply->completed && get_time() < end;) run_for(100us);
  EXPECT_TRUE(reply->completed);
  return *reply;
}

int SimulatorFixture::count_allowed_checks(int count, const agent::CheckItem& item) {
  int allowed = 0;
  while (count > 0) {
    if (!agents[++next_agent_index_ % agents.size()].is_accepting()) continue;
    allowed += check(next_agent_index_ % agents.size(), item).allowed ? 1 : 0;
    run_for(200us);
    --count;
  }
  return allowed;
}

int SimulatorFixture::count_allowed_keys(int keys, agent::CheckItem item) {
  std::vector<std::shared_ptr<RecordedDecision>> replies;
  replies.reserve(keys);
  for (int n = 0; n < keys; ++n) {
    const std::string key = std::to_string(n);
    item.key = key;
    replies.push_back(send_check(0, {item}));
  }
  return static_cast<int>(std::ranges::count_if(
      replies, [&](const auto& reply) { return wait_for_decision(reply).allowed; }));
}

std::vector<double> SimulatorFixture::run_offered_load(const agent::CheckItem& item,
                                                       const std::vector<double>& rates,
                                                       Duration duration) {
  std::vector<double> sums(rates.size());
  std::partial_sum(rates.begin(), rates.end(), sums.begin());
  std::vector<std::pair<std::size_t, std::shared_ptr<RecordedDecision>>> replies;
  for (const Time end = get_time() + duration; get_time() < end;) {
    run_for(clamp_to_duration(random.next_exponential() / sums.back()));
    const std::size_t agent =
        std::ranges::upper_bound(sums, random.next_double() * sums.back()) - sums.begin();
    replies.emplace_back(agent, send_check(agent, {item}));
  }
  std::vector<double> admitted(rates.size());
  for (const auto& [agent, reply] : replies)
    admitted[agent] += reply->allowed ? 1 / to_seconds(duration) : 0;
  return admitted;
}

double SimulatorFixture::measure_allowed_rate(const agent::CheckItem& item,
                                              const std::vector<double>& rates, Duration duration) {
  const std::vector<double> admitted = run_offered_load(item, rates, duration);
  return std::accumulate(admitted.begin(), admitted.end(), 0.0);
}

agent::CheckError SimulatorFixture::settle(std::size_t agent, const RecordedDecision& reply,
                                           std::int64_t cost) {
  const agent::ActualCost actual_cost{.cost = Tokens(cost)};
  return agents[agent].settle(reply.ticket.value(), {&actual_cost, 1});
}

void SimulatorFixture::restart_coordinator(bool clean) {
  clean ? coordinator.stop() : coordinator.kill();
  run_for(20ms);
  coordinator.start();
  run_for(200ms);
}

}  // namespace allot::sim
