#include "tests/sim/chaos/chaos_workload.h"

namespace allot::sim {

using namespace std::chrono_literals;

void ChaosWorkload::add_item(CheckRequest& request, BudgetUnderTest& budget) {
  Random& random = simulation_.random;
  const std::size_t key = random.next_bool(0.6) ? 0 : random.next_bits() % budget.get_key_count();
  const bool tier = key == 1 || (key == 2 && random.next_bool(0.5));
  request.items.push_back(
      {.budget = budget.get_budget().name,
       .key = budget.get_key(key),
       .tier = tier ? BudgetUnderTest::kTier : "",
       .cost = Tokens(
           random.next_bool(0.9) ? 1 : random.next_in_range(1, random.next_bool(0.9) ? 4 : 60)),
       .min_remaining = Tokens(random.next_bool(0.03) ? random.next_in_range(1, 20) : 0)});
  request.buckets.emplace_back(&budget, key);
}

void ChaosWorkload::send_random_check(std::size_t agent) {
  Random& random = simulation_.random;
  SimAgent& sim_agent = simulation_.agents[agent];
  if (!sim_agent.is_accepting()) {
    ++outage_check_count;
    return;
  }
  const auto request = std::make_shared<CheckRequest>(agent);
  const std::size_t first = random.next_bits() % budgets_.size();
  add_item(*request, budgets_[first]);
  if (random.next_bool(0.005)) {
    sim_agent.charge({.budget = request->items[0].budget,
                      .key = request->items[0].key,
                      .tier = request->items[0].tier});
    return;
  }
  if (random.next_bool(0.15)) add_item(*request, budgets_[(first + 1) % budgets_.size()]);
  request->check = {.peek = random.next_bool(0.02),
                    .reserve = random.next_bool(0.15),
                    .max_wait = random.next_bool(0.02) ? random.next_in_range(1ms, 800ms) : 0ms,
                    .ticket_ttl = random.next_bool(0.9) ? 1s : 3s};
  send_request(request);
  if (!random.next_bool(0.02)) return;
  sim_agent.schedule_action(random.next_in_range(0ms, 20ms),
                            [&sim_agent, request_id = sim_agent.get_last_request_id()] {
                              sim_agent.cancel_check(request_id);
                            });
}

void ChaosWorkload::send_simple_check(std::size_t agent, BudgetUnderTest& budget, Tokens cost,
                                      std::function<void(bool)> done) {
  const auto request = std::make_shared<CheckRequest>(agent);
  request->items = {{.budget = budget.get_budget().name, .key = budget.get_key(0), .cost = cost}};
  request->buckets = {{&budget, 0}};
  request->check.ticket_ttl = 1s;
  request->on_done = std::move(done);
  send_request(request);
}

void ChaosWorkload::send_request(const std::shared_ptr<CheckRequest>& request) {
  SimAgent& sim_agent = simulation_.agents[request->agent_index];
  request->arrived_at = simulation_.get_time();
  request->pause_count = sim_agent.get_pause_count();
  request->check.items = request->items;
  ++pending_count;
  if (!sim_agent.get_core().is_coordinator_up()) ++outage_check_count;
  const auto make_callback = [&] {
    return
        [this, request](const agent::Decision* decision) { handle_decision(*request, decision); };
  };
  if (const agent::Decision* decision = sim_agent.check(request->check, make_callback))
    handle_decision(*request, decision);
}

void ChaosWorkload::handle_decision(const CheckRequest& request, const agent::Decision* decision) {
  --pending_count;
  if (decision == nullptr) return;
  const SimAgent& sim_agent = simulation_.agents[request.agent_index];
  if (request.check.max_wait == 0s && request.pause_count == sim_agent.get_pause_count())
    max_latency = std::max(max_latency, simulation_.get_time() - request.arrived_at);
  const bool decided = decision->error == agent::CheckError::kNone;
  if (request.on_done) request.on_done(decided && decision->allowed);
  if (decided && decision->degraded) ++degraded_count;
  if (!decided || !decision->allowed || request.check.peek) return;
  RecordRefs records;
  const check::Micros now = simulation_.get_time().time_since_epoch();
  for (std::size_t n = 0; n < request.items.size(); ++n) {
    const auto [budget, key] = request.buckets[n];
    records.emplace_back(budget, budget->records.size());
    budget->records.push_back(
        {{request.arrived_at.time_since_epoch(), now, request.items[n].cost.to_double(),
          now + subtract_drift_margin(request.check.ticket_ttl)},
         key,
         decision->items[n].degraded,
         sim_agent.get_incarnation_count() * simulation_.agents.size() + request.agent_index,
         budget->get_shard_epoch(key)});
  }
  if (decision->ticket) schedule_settlement(request, *decision->ticket, records);
}

// A killed agent's permits stay in use until they expire. A stopped agent releases them.
void ChaosWorkload::schedule_settlement(const CheckRequest& request, agent::Ticket ticket,
                                        const RecordRefs& records) {
  SimAgent& sim_agent = simulation_.agents[request.agent_index];
  const auto release = [this, records] {
    for (const auto& [budget, index] : records) {
      check::Micros& released = budget->records[index].admission.released_at;
      released = std::min(released, simulation_.get_time().time_since_epoch());
    }
  };
  sim_agent.on_shutdown.emplace_back(release);
  if (simulation_.random.next_bool(0.05)) return;
  sim_agent.schedule_action(
      simulation_.random.next_in_range(0ms, 600ms), [this, &sim_agent, ticket, records, release] {
        if (!sim_agent.is_accepting()) return;
        std::vector<agent::ActualCost> costs;
        for (const auto& [budget, index] : records) {
          const Tokens estimate = clamp_to_tokens(budget->records[index].admission.cost);
          costs.push_back({budget->get_budget().name,
                           Tokens(simulation_.random.next_in_range(0, estimate.count() + 1))});
        }
        if (sim_agent.settle(ticket, costs) != agent::CheckError::kNone) return;
        release();
        for (std::size_t n = 0; n < records.size(); ++n) {
          const auto& [budget, index] = records[n];
          double& cost = budget->records[index].admission.cost;
          if (budget->get_budget().kind != Kind::kConcurrency)
            cost = std::min(cost, costs[n].cost.to_double());
        }
      });
}

}  // namespace allot::sim
