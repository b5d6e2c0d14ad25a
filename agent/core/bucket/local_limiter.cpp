#include "agent/core/bucket/local_limiter.h"

#include <algorithm>

namespace allot::agent {

void LocalLimiter::advance(RateFraction fraction, ClockReading clock) {
  // The elapsed time refills at the smaller of the old and the new fraction.
  MeteredBucket::advance(clock.with_time(std::max(clock.now, get_clock().now)),
                         fraction_ ? std::min(fraction, fraction_) : fraction);
  fraction_ = fraction;
  capacity_ = scale_by_fraction(get_limit().capacity);
}

bool LocalLimiter::apply_limit_change(const Limit& limit, ClockReading clock) {
  if (limit == get_limit()) return false;
  advance(fraction_, clock);
  const double old_rate = get_limit().get_rate_per_second();
  const Tokens old_capacity = std::exchange(capacity_, scale_by_fraction(limit.capacity));
  set_limit(limit);
  apply_burst_change(get_state(), limit, old_rate, old_capacity, capacity_);
  return get_traits(limit.kind).has_refill_rate &&
         (capacity_ < old_capacity || limit.get_rate_per_second() < old_rate);
}

LocalLimiter LocalLimiter::make_preview(const Limit& tier_limit) {
  if (!tier_preview_) tier_preview_ = std::make_unique<TierPreview>();
  LocalLimiter preview(tier_limit, get_clock());
  preview.get_state() =
      tier_preview_->update(get_limit(), get_state(), tier_limit, get_clock(), fraction_);
  preview.advance(fraction_, get_clock());
  return preview;
}

Tokens LocalLimiter::scale_by_fraction(Tokens amount) const {
  const auto scaled = static_cast<__int128>(amount.count()) * fraction_.count();
  return Tokens(static_cast<std::int64_t>((scaled + kFullRate.count() - 1) / kFullRate.count()));
}

Duration LocalLimiter::get_time_until(Tokens amount) const {
  if (amount > capacity_) return kForever;
  const Limit& limit = get_limit();
  const ScaledTokens max_spent = limit.to_scaled(capacity_ - amount);
  return get_traits(limit.kind).has_refill_rate
             ? limit.compute_refill_time(fraction_, get_state().spent - max_spent)
             : compute_wait_time(max_spent);
}

Tokens LocalLimiter::refund(Tokens amount, Time spent_at) {
  const Tokens spent_before = get_spent_tokens();
  MeteredBucket::refund(amount, spent_at);
  return spent_before - get_spent_tokens();
}

}  // namespace allot::agent
