#include "coordinator/core/bucket/bucket.h"

#include <algorithm>

namespace allot::coordinator {
namespace {

// Returns the revision that was in force at `generation`.
auto find_revision(const BudgetState& budget_state, Generation generation) {
  const auto& revisions = budget_state.revisions;
  const auto later = std::ranges::upper_bound(revisions, generation, {}, &Revision::generation);
  return later == revisions.begin() ? later : later - 1;
}

Limit get_revision_limit(const Revision& revision, const BudgetState& budget_state,
                         std::string_view key, TierId tier) {
  return resolve_limit(*revision.budget, budget_state.overrides, key,
                       budget_state.tiers.get_name(tier));
}

}  // namespace

TokenPool activate_bucket(const BudgetState& budget_state, std::string_view key, IdleBucket idle,
                          ClockReading clock) {
  auto revision = find_revision(budget_state, idle.generation);
  TokenPool pool(get_revision_limit(*revision, budget_state, key, idle.tier),
                 std::move(idle.meter_state));
  while (++revision != budget_state.revisions.end()) {
    pool.advance_time(clock.with_time(std::min(revision->effective_at, clock.now)));
    pool.apply_limit_change(get_revision_limit(*revision, budget_state, key, idle.tier), true);
    if (revision->reset) pool.reset();
  }
  pool.advance_time(clock);
  return pool;
}

BucketRecord make_bucket_record(const BudgetState& budget_state, TierId tier,
                                const TokenPool& pool) {
  const ScaledTokens spent =
      rescale_ceil(pool.get_meter_state().spent, pool.get_limit(), kCanonicalScale);
  const Tokens spent_tokens = kCanonicalScale.floor_tokens(spent);
  BucketRecord record{.generation = budget_state.get_generation(),
                      .tier = budget_state.tiers.get_name(tier),
                      .spent = spent_tokens,
                      .fraction = static_cast<std::uint32_t>(
                          (spent - kCanonicalScale.to_scaled(spent_tokens)).count()),
                      .at = pool.get_meter_state().reference_time,
                      .spend_samples = pool.get_meter_state().spend_samples};
  if (const ClampedSpend& clamped = pool.get_meter_state().clamped; clamped.amount) {
    record.clamped = pool.get_limit().ceil_tokens(clamped.amount);
    record.clamped_per_second = clamped.rate_per_second;
  }
  if (budget_state.force_persistence && pool.get_traits().has_refill_rate) {
    record.burst = pool.get_limit().capacity;
    record.clamped_per_second =
        std::max(record.clamped_per_second, pool.get_limit().get_rate_per_second());
  }
  return record;
}

IdleBucket to_idle_bucket(BudgetState& budget_state, std::string_view key,
                          const BucketRecord& record) {
  const TierId tier = budget_state.tiers.intern_name(record.tier);
  const Limit limit =
      get_revision_limit(*find_revision(budget_state, record.generation), budget_state, key, tier);
  const ScaledTokens spent =
      kCanonicalScale.to_scaled(record.spent) + ScaledTokens(record.fraction);
  MeterState meter_state{rescale_ceil(spent, kCanonicalScale, limit),
                         record.at,
                         record.spend_samples,
                         {limit.to_scaled(record.clamped), record.clamped_per_second}};
  if (record.burst)
    apply_burst_change(meter_state, limit, record.clamped_per_second, *record.burst,
                       limit.capacity);
  return {.meter_state = std::move(meter_state),
          .generation = record.generation,
          .tier = tier,
          .persisted = true};
}

}  // namespace allot::coordinator
