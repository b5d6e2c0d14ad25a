#pragma once

#include <memory>

#include "common/meter/meter.h"
#include "common/meter/metered_bucket.h"

namespace allot::agent {

// A fraction of a limit that the agent meters without the coordinator: its fallback fraction in an
// outage, or all of a budget with local enforcement. Every call but advance() and
// apply_limit_change() is as of the last advance(). Not thread-safe.
class LocalLimiter : private MeteredBucket {
 public:
  LocalLimiter(const Limit& limit, ClockReading clock) : MeteredBucket(limit, clock) {}

  using MeteredBucket::enable_refund_history;
  using MeteredBucket::get_spent_tokens;

  void advance(RateFraction fraction, ClockReading clock);
  // Keeps the spent tokens. Returns whether a token bucket's burst or rate decreased, after which
  // earlier spending cannot be refunded.
  bool apply_limit_change(const Limit& limit, ClockReading clock);
  // Returns a copy under `tier_limit`; see TierPreview.
  LocalLimiter make_preview(const Limit& tier_limit);

  // Rounds up, so that even the smallest fraction holds one token.
  [[nodiscard]] Tokens scale_by_fraction(Tokens amount) const;
  [[nodiscard]] Tokens get_capacity() const { return capacity_; }
  [[nodiscard]] Tokens get_tokens() const { return capacity_ - get_spent_tokens(); }
  [[nodiscard]] bool empty() const { return get_state().empty(); }
  [[nodiscard]] Duration get_time_until(Tokens amount) const;

  void spend(Tokens amount) { MeteredBucket::spend(get_limit().to_scaled(amount)); }
  // Spends as much of `amount` as leaves at most `max_spent` spent.
  void spend_up_to(Tokens amount, Tokens max_spent) {
    spend(std::min(amount, max_spent - get_spent_tokens()));
  }
  // Returns how much of `amount` had not expired, and so was credited.
  Tokens refund(Tokens amount, Time spent_at);

 private:
  RateFraction fraction_;
  Tokens capacity_;
  std::unique_ptr<TierPreview> tier_preview_;
};

}  // namespace allot::agent
