#include "tests/sim/chaos/usage_audit.h"

#include <format>

#include "common/budget/serialization.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;

// Its tier refills at once, so a key that is wrongly moved there loses its usage.
constexpr std::string_view kMeteredBudget = "metered";
constexpr std::string_view kFastTier = "fast";
// It refills within a lease, so only its debt is stored.
constexpr std::string_view kDebtBudget = "debt";
constexpr std::string_view kChargedKey = "charged";
constexpr std::string_view kLoweredKey = "lowered";
// Far more than kDebtBudget refills in a run.
constexpr std::int64_t kChargeCost = 1'000'000;
constexpr std::int64_t kEstimatedCost = 1000;
constexpr std::int64_t kActualCost = 10;

Budget make_metered_budget(Random& random) {
  constexpr std::array kMeters{R"("limit": 0, "burst": 1000000000000)",
                               R"("limit": 1000000000000, "kind": "fixed_window")",
                               R"("limit": 1000000000000, "kind": "sliding_window")",
                               R"("limit": 1000000000000, "kind": "sliding_log")"};
  return parse_budget_json(
      kMeteredBudget,
      std::format(R"({{{}, "per": "366d", "per_key": true, "enforcement": "exact", )"
                  R"("on_outage": "share", "tiers": {{"{}": {{"limit": {}, "per": "1s"}}}}}})",
                  kMeters[random.next_bits() % kMeters.size()], kFastTier, 1000 * kChargeCost));
}

}  // namespace

UsageAudit::UsageAudit(Simulation& simulation) : simulation_(simulation) {
  simulation.put_budget(make_metered_budget(simulation.random));
  simulation.put_budget(parse_budget_json(kDebtBudget, R"({"limit": 100})"));
  for (const std::string_view key : {kChargedKey, kLoweredKey}) {
    simulation.agents[0].charge(
        {.budget = kMeteredBudget, .key = key, .cost = Tokens(kChargeCost)});
    metered_keys_[std::string(key)] = {kChargeCost, kChargeCost};
  }
  simulation.run_for(200ms);
}

void UsageAudit::make_operation(std::size_t agent) {
  SimAgent& sim_agent = simulation_.agents[agent];
  if (!sim_agent.is_accepting()) return;
  const double choice = simulation_.random.next_double();
  if (choice < 0.25)
    return make_charge(sim_agent, kMeteredBudget, metered_keys_[std::string(kChargedKey)]);
  if (choice < 0.5) return make_charge(sim_agent, kDebtBudget, debt_);
  if (choice < 0.65) return make_check_without_spending(sim_agent);
  if (choice < 0.98) return make_reservation(sim_agent);
  change_override();
}

void UsageAudit::make_charge(SimAgent& sim_agent, std::string_view budget, UsageRange& range) {
  const agent::CheckItem item{.budget = budget, .key = kChargedKey, .cost = Tokens(kChargeCost)};
  if (sim_agent.charge(item) != agent::CheckError::kNone) return;
  range.max += kChargeCost;
  sim_agent.on_save.emplace_back([&range] { range.min += kChargeCost; });
}

// A peek, or a check that its second item denies.
void UsageAudit::make_check_without_spending(SimAgent& sim_agent) {
  const bool peek = simulation_.random.next_bool(0.5);
  const std::array<agent::CheckItem, 2> items{
      {{kMeteredBudget, kChargedKey, kFastTier}, {.budget = kDebtBudget, .cost = kMaxTokens}}};
  sim_agent.check({.items = std::span(items).first(peek ? 1 : 2), .peek = peek},
                  [] { return [](const agent::Decision*) {}; });
}

void UsageAudit::make_reservation(SimAgent& sim_agent) {
  // The pool pays again for each grant that a broken link loses.
  constexpr std::int64_t kMaxPaymentCount = 5;
  auto& [key, range] = *metered_keys_
                            .emplace(std::format("reserved{}", metered_keys_.size()),
                                     UsageRange{0, kMaxPaymentCount * kEstimatedCost})
                            .first;
  const Time sent_at = simulation_.get_time();
  const auto handle_decision = [this, &sim_agent, &range,
                                sent_at](const agent::Decision* decision) {
    if (decision == nullptr || decision->error != agent::CheckError::kNone || !decision->ticket)
      return;
    // Too soon for a second request, or for one whose grant was lost.
    const Duration max_delay =
        decision->degraded ? 0ms : 3 * sim_agent.network_path.upstream.delay + 5ms;
    if (simulation_.get_time() - sent_at <= max_delay) range.max = kEstimatedCost;
    schedule_settlement(sim_agent, *decision->ticket, range);
  };
  const agent::CheckItem item{.budget = kMeteredBudget, .key = key, .cost = Tokens(kEstimatedCost)};
  if (const agent::Decision* decision =
          sim_agent.check({.items = {&item, 1}, .reserve = true, .ticket_ttl = 3s},
                          [&] { return handle_decision; })) {
    handle_decision(decision);
  }
}

void UsageAudit::schedule_settlement(SimAgent& sim_agent, agent::Ticket ticket, UsageRange& range) {
  sim_agent.schedule_action(simulation_.random.next_in_range(0ms, 2500ms),
                            [&sim_agent, ticket, &range] {
                              const agent::ActualCost cost{.cost = Tokens(kActualCost)};
                              if (!sim_agent.is_accepting() ||
                                  sim_agent.settle(ticket, {&cost, 1}) != agent::CheckError::kNone)
                                return;
                              sim_agent.on_save.emplace_back([&range] {
                                range.min = kActualCost;
                                range.max -= kEstimatedCost - kActualCost;
                              });
                            });
}

void UsageAudit::change_override() {
  std::optional<LimitSpec> limit_spec;
  if (simulation_.random.next_bool(0.6)) limit_spec = {.limit = Tokens()};
  simulation_.pick_coordinator().submit_operations(
      {OverrideDelta{std::string(kMeteredBudget), std::string(kLoweredKey), limit_spec}});
}

void UsageAudit::verify_usage(std::vector<std::string>& violations) {
  simulation_.apply_operation(OverrideDelta{std::string(kMeteredBudget), std::string(kLoweredKey)});
  const auto verify = [&](std::string_view name, std::int64_t used, const UsageRange& range) {
    if (used >= range.min && used <= range.max) return;
    violations.push_back(
        std::format("{} has a usage of {}, expected {} to {}", name, used, range.min, range.max));
  };
  for (const auto& [key, range] : metered_keys_)
    verify(key,
           simulation_.get_owner(kMeteredBudget, key).get_usage(kMeteredBudget, key).used.count(),
           range);
  const std::int64_t debt = simulation_.get_owner(kDebtBudget).get_usage(kDebtBudget).used.count();
  verify(kDebtBudget, (debt + kChargeCost / 2) / kChargeCost * kChargeCost, debt_);
}

}  // namespace allot::sim
