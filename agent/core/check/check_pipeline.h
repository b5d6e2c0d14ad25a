#pragma once

#include <expected>

#include "agent/core/check/ticket_table.h"

// The steps of a check, in order: resolve its names, make one Acquisition for each bucket, evaluate
// those, and finalize. try_decide_fast_path() runs them without waiting. If it returns false,
// CheckProcessor runs the same steps, and suspends the check before the last.
namespace allot::agent {

inline constexpr Duration kOverloadedRetryDelay = std::chrono::seconds(1);

// A CheckItem with its names looked up. Valid until the lock on the agent is released.
struct ResolvedItem {
  const std::shared_ptr<BudgetState>* budget_state = nullptr;
  // Empty unless the budget is per key.
  std::string_view key;
  TierId tier = 0;
  // Null if the agent has no state for the bucket.
  BucketState* bucket = nullptr;
};
std::expected<ResolvedItem, CheckError> resolve_item(const CheckItem& item, const Catalog& catalog,
                                                     const BucketTable& buckets);

struct ResolvedCheck {
  ResolvedCheck(const Check& unresolved, const Catalog& catalog, const BucketTable& buckets);

  // The decision for `error`.
  [[nodiscard]] Decision make_error_decision() const {
    return {.error = error, .failed_budget_name = check.items[items.size()].budget};
  }

  const Check& check;
  // One for each of `check.items`, up to the first that fails with `error`.
  std::inplace_vector<ResolvedItem, kMaxCheckItems> items;
  CheckError error = CheckError::kNone;
};

// For each item of a check, the index of its acquisition.
using AcquisitionIndexes = std::inplace_vector<std::uint8_t, kMaxCheckItems>;

// Items that name the same bucket share one acquisition.
void add_acquisition(auto& acquisitions, AcquisitionIndexes& acquisition_indexes,
                     BucketState& bucket, TierId tier, const CheckItem& item) {
  std::size_t index = 0;
  while (index < acquisitions.size() && acquisitions[index].bucket != &bucket) ++index;
  if (index == acquisitions.size()) acquisitions.push_back({.bucket = &bucket, .tier = tier});
  acquisitions[index].cost += item.cost;
  acquisitions[index].min_remaining =
      std::max(acquisitions[index].min_remaining, item.min_remaining);
  acquisitions[index].records_debt |= item.records_debt;
  acquisition_indexes.push_back(static_cast<std::uint8_t>(index));
}

// `reserve` is set in the result if an allowed check needs a ticket.
CheckParameters make_check_parameters(const Check& check,
                                      std::span<const Acquisition> acquisitions);

inline std::uint32_t get_stripe_index(const BucketState& bucket) {
  return bucket.shard % kStripeCount;
}

// Allows a simple check if a hot bucket's leased tokens cover `cost` and stay above the low
// watermark. Otherwise returns false with nothing spent or counted. The limit must be current.
[[gnu::always_inline]] inline bool try_spend_leased_tokens(BucketState& bucket, Tokens cost,
                                                           const AgentContext& context,
                                                           FastPathResult& result) {
  if (!bucket.lease.is_usable() || bucket.wait_queue || bucket.uses_permits() ||
      bucket.is_unreachable(context) || !bucket.demand.allows_fast_path() ||
      bucket.get_last_spend_tier() != bucket.get_tier()) {
    return false;
  }
  LeasedBucket& leased = bucket.lease.get_bucket();
  const Limit& limit = bucket.get_limit();
  leased.advance(context.get_time());
  const Tokens tokens = leased.get_tokens();
  if (cost > std::min(tokens, limit.capacity) || bucket.lease.crosses_low_watermark(tokens, cost))
    return false;
  bucket.budget_state->counters.record_allowed(cost);
  leased.spend(cost);
  bucket.demand.record_check(cost, context.get_time());
  bucket.fleet_estimate.record_retry_hint({}, {});
  result = {limit.tokens,
            std::min(bucket.fleet_estimate.get_remote_tokens() + tokens - cost, limit.capacity)};
  return true;
}

// Decides a check that changes only its existing buckets, and needs none of them rescheduled.
// Otherwise returns false with nothing spent or counted. `locks` is null under exclusive access,
// and `tickets` is null without it.
bool try_decide_fast_path(const ResolvedCheck& resolved, const AgentContext& context,
                          StripeLocks* locks, TicketTable* tickets, Decision& decision);

void record_demand(const Acquisition& acquisition, const CheckParameters& parameters, Time now);
// Fills in `decision`, counts it, and commits all of the evaluated `acquisitions` or none.
void finalize_check(std::span<Acquisition> acquisitions,
                    const AcquisitionIndexes& acquisition_indexes,
                    const CheckParameters& parameters, const AgentContext& context,
                    TicketTable* tickets, Decision& decision);
// Denies a check because the agent has no capacity for the bucket of the item at `denied_index`,
// and counts it. The other item decisions have their limits, but no counts.
void build_overloaded_decision(const ResolvedCheck& resolved, std::size_t denied_index,
                               Decision& decision);

}  // namespace allot::agent
