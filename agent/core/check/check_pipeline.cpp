#include "agent/core/check/check_pipeline.h"

#include <algorithm>

namespace allot::agent {
namespace {

bool try_decide_simple_check(const ResolvedCheck& resolved, const AgentContext& context,
                             Decision& decision) {
  if (!resolved.check.is_simple_check()) return false;
  BucketState& bucket = *resolved.items[0].bucket;
  FastPathResult result;
  if (!bucket.is_limit_current(resolved.items[0].tier) ||
      !try_spend_leased_tokens(bucket, resolved.check.items[0].cost, context, result))
    return false;
  decision.reset(true);
  set_remaining(decision.items.emplace_back(make_item_decision(bucket)), bucket, result.remaining,
                context.get_time());
  return true;
}

// Whether the evaluated `acquisition` can be finalized without rescheduling its bucket.
bool is_fast_path_eligible(const Acquisition& acquisition, const CheckParameters& parameters) {
  const BucketState& bucket = *acquisition.bucket;
  if (acquisition.is_undecided() || bucket.wait_queue ||
      (parameters.can_wait && acquisition.is_denied()))
    return false;
  if (bucket.is_local() || bucket.get_limit().unlimited) return true;
  return bucket.demand.allows_fast_path() && !acquisition.crosses_low_watermark &&
         !acquisition.decision.degraded;
}

bool try_decide_acquisitions(const ResolvedCheck& resolved, const AgentContext& context,
                             TicketTable* tickets, Decision& decision) {
  std::inplace_vector<Acquisition, kMaxCheckItems> acquisitions;
  AcquisitionIndexes acquisition_indexes;
  for (const ResolvedItem& item : resolved.items) {
    add_acquisition(acquisitions, acquisition_indexes, *item.bucket, item.tier,
                    resolved.check.items[acquisition_indexes.size()]);
  }
  const CheckParameters parameters = make_check_parameters(resolved.check, acquisitions);
  if (parameters.reserve && (tickets == nullptr || tickets->size() >= kMaxTickets)) return false;
  for (Acquisition& acquisition : acquisitions) {
    const BucketState& bucket = *acquisition.bucket;
    if (!bucket.is_limit_current(acquisition.tier) ||
        (parameters.reserve && !bucket.lease.expects_refunds()))
      return false;
    evaluate_acquisition(acquisition, parameters, context);
    if (!is_fast_path_eligible(acquisition, parameters)) return false;
  }
  for (const Acquisition& acquisition : acquisitions)
    record_demand(acquisition, parameters, context.get_time());
  finalize_check(acquisitions, acquisition_indexes, parameters, context, tickets, decision);
  return true;
}

void increment_counter(std::atomic<std::uint64_t>& counter, std::uint64_t amount = 1) {
  counter.fetch_add(amount, std::memory_order_relaxed);
}

void count_acquisition(const Acquisition& acquisition, bool allowed) {
  BudgetCounters& counters = acquisition.bucket->budget_state->counters;
  if (!allowed && !acquisition.denies_check()) return;
  if (acquisition.waited) increment_counter(counters.waited);
  if (acquisition.decision.degraded) increment_counter(counters.degraded);
  if (!acquisition.is_denied()) {
    counters.record_allowed(acquisition.cost);
  } else {
    if (acquisition.state == Acquisition::State::kDeniedTentative && !acquisition.waited)
      acquisition.bucket->lease.record_local_denial();
    increment_counter(counters.denied_tokens, acquisition.cost.count());
    increment_counter(allowed
                          ? counters.shadow_denied
                          : counters.denied[static_cast<std::size_t>(acquisition.decision.reason)]);
  }
}

// For an `item_decision` that counts `acquisition.cost` as spent, in a check that another budget
// denied.
void restore_unspent_cost(const Acquisition& acquisition, ItemDecision& item_decision) {
  const Limit& limit = acquisition.bucket->get_limit();
  item_decision.remaining = std::min(item_decision.remaining + acquisition.cost, limit.capacity);
  const Tokens spent = limit.capacity - item_decision.remaining;
  if (get_traits(limit.kind).has_refill_rate) {
    item_decision.time_until_full = limit.compute_refill_time(kFullRate, limit.to_scaled(spent));
  } else if (!spent) {
    item_decision.time_until_full = {};
  }
}

void build_decision(std::span<const Acquisition> acquisitions,
                    const AcquisitionIndexes& acquisition_indexes,
                    const CheckParameters& parameters, Decision& decision) {
  decision.reset(std::ranges::none_of(acquisitions, &Acquisition::denies_check));
  for (const std::uint8_t index : acquisition_indexes) {
    const Acquisition& acquisition = acquisitions[index];
    ItemDecision& item_decision = decision.items.emplace_back(acquisition.decision);
    if (!decision.allowed && !acquisition.is_denied() && acquisition.cost_deducted) {
      restore_unspent_cost(acquisition, item_decision);
    }
    decision.degraded |= item_decision.degraded && (decision.allowed || acquisition.denies_check());
    decision.shadow_denied |= decision.allowed && acquisition.is_denied();
    if (has_reply_priority(item_decision, decision.items[decision.primary_item_index]))
      decision.primary_item_index = decision.items.size() - 1;
  }
  if (parameters.peek) return;
  for (const Acquisition& acquisition : acquisitions)
    count_acquisition(acquisition, decision.allowed);
}

}  // namespace

std::expected<ResolvedItem, CheckError> resolve_item(const CheckItem& item, const Catalog& catalog,
                                                     const BucketTable& buckets) {
  const std::shared_ptr<BudgetState>& budget_state = catalog.find(item.budget);
  if (!budget_state) return std::unexpected(CheckError::kUnknownBudget);
  const Budget& budget = *budget_state->budget;
  if (budget.per_key && item.key.empty()) return std::unexpected(CheckError::kMissingKey);
  if (!item.tier.empty() && !budget.tiers.contains(item.tier))
    return std::unexpected(CheckError::kUnknownTier);
  const std::string_view key = budget.per_key ? item.key : std::string_view();
  return ResolvedItem{
      .budget_state = &budget_state,
      .key = key,
      .tier = item.tier.empty() ? 0 : budget_state->tiers.find(item.tier).value_or(0),
      .bucket = buckets.find(*budget_state, key)};
}

ResolvedCheck::ResolvedCheck(const Check& unresolved, const Catalog& catalog,
                             const BucketTable& buckets)
    : check(unresolved) {
  for (const CheckItem& item : check.items) {
    const auto resolved = resolve_item(item, catalog, buckets);
    if (!resolved) {
      error = resolved.error();
      return;
    }
    items.push_back(*resolved);
  }
}

CheckParameters make_check_parameters(const Check& check,
                                      std::span<const Acquisition> acquisitions) {
  const auto uses_permits = [](const Acquisition& acquisition) {
    return get_traits(acquisition.bucket->get_budget().kind).uses_permits;
  };
  return {
      .peek = check.peek,
      .reserve = !check.peek && (check.reserve || std::ranges::any_of(acquisitions, uses_permits)),
      .ticket_ttl = check.ticket_ttl,
      .can_wait = check.max_wait > Duration()};
}

bool try_decide_fast_path(const ResolvedCheck& resolved, const AgentContext& context,
                          StripeLocks* locks, TicketTable* tickets, Decision& decision) {
  if (resolved.error != CheckError::kNone) return false;
  std::uint64_t stripes = 0;
  for (const ResolvedItem& item : resolved.items) {
    if (item.bucket == nullptr) return false;
    stripes |= std::uint64_t{1} << get_stripe_index(*item.bucket);
  }
  if (locks != nullptr) locks->lock(stripes);
  const bool decided = try_decide_simple_check(resolved, context, decision) ||
                       try_decide_acquisitions(resolved, context, tickets, decision);
  if (locks != nullptr) locks->unlock(stripes);
  return decided;
}

// A low-priority check that only the pool can decide must not draw rate away from the pool.
void record_demand(const Acquisition& acquisition, const CheckParameters& parameters, Time now) {
  BucketState& bucket = *acquisition.bucket;
  if (!bucket.is_leased() || parameters.peek ||
      acquisition.decision.reason == DenyReason::kTooLarge)
    return;
  if (!acquisition.min_remaining ||
      bucket.fleet_estimate.has_min_remaining(acquisition.min_remaining, now))
    bucket.demand.record_check(acquisition.cost, now);
}

void finalize_check(std::span<Acquisition> acquisitions,
                    const AcquisitionIndexes& acquisition_indexes,
                    const CheckParameters& parameters, const AgentContext& context,
                    TicketTable* tickets, Decision& decision) {
  build_decision(acquisitions, acquisition_indexes, parameters, decision);
  const bool spend = decision.allowed && !parameters.peek;
  for (Acquisition& acquisition : acquisitions) {
    if (spend) {
      commit_acquisition(acquisition, parameters, context);
    } else {
      roll_back_acquisition(acquisition, context);
    }
    FleetEstimate& estimate = acquisition.bucket->fleet_estimate;
    // The check that got the retry hint has now been allowed, or another has taken its tokens.
    if (spend && !acquisition.is_denied()) estimate.record_retry_hint({}, {});
    if (!acquisition.is_denied() || acquisition.decision.reason != DenyReason::kExhausted) continue;
    estimate.record_retry_hint(acquisition.get_required_tokens(),
                               add_duration(context.get_time(), acquisition.decision.retry_after));
  }
  if (spend && tickets != nullptr && parameters.reserve) {
    decision.ticket = tickets->issue(acquisitions, parameters.ticket_ttl, context.get_time());
  }
}

void build_overloaded_decision(const ResolvedCheck& resolved, std::size_t denied_index,
                               Decision& decision) {
  if (resolved.error != CheckError::kNone) {
    decision = resolved.make_error_decision();
    return;
  }
  decision.reset(false);
  for (const ResolvedItem& item : resolved.items) {
    const BudgetState& budget_state = **item.budget_state;
    const Limit limit = resolve_limit(*budget_state.budget, budget_state.overrides, item.key,
                                      resolved.check.items[decision.items.size()].tier);
    ItemDecision& item_decision =
        decision.items.emplace_back(make_item_decision(budget_state, limit));
    if (limit.unlimited) item_decision.limit = kMaxTokens;
    item_decision.has_counts = false;
  }
  decision.primary_item_index = denied_index;
  ItemDecision& denial = decision.items[denied_index];
  denial.reason = DenyReason::kOverloaded;
  denial.retry_after = kOverloadedRetryDelay;
  denial.has_counts = true;
  if (resolved.check.peek) return;
  BudgetCounters& counters = (*resolved.items[denied_index].budget_state)->counters;
  increment_counter(counters.denied[static_cast<std::size_t>(denial.reason)]);
}

}  // namespace allot::agent
