#pragma once

#include "common/wire/messages.h"

namespace allot::agent {

// The capacity, tokens and rate that an agent has leased of one bucket. Call advance() with the
// current time before any other method. Not thread-safe.
class LeasedBucket {
 public:
  // Refills the bucket, or empties it if the lease has expired. No timer is needed for expiry.
  void advance(Time now) {
    if (now >= expires_at_) [[unlikely]] {
      return expire_lease();
    }
    if (now <= updated_at_) return;
    if (rate_)
      set_unfilled(scaled_unfilled_ -
                   limit_.compute_refill(
                       rate_, to_drift_adjusted_time(now) - to_drift_adjusted_time(updated_at_),
                       scaled_unfilled_));
    updated_at_ = now;
  }

  [[nodiscard]] const Limit& get_limit() const { return limit_; }
  [[nodiscard]] Tokens get_tokens() const { return capacity_ - unfilled_; }
  [[nodiscard]] Tokens get_escrowed_tokens() const { return escrowed_tokens_; }
  [[nodiscard]] RateFraction get_rate() const { return rate_; }
  [[nodiscard]] bool has_unreported_release() const { return release_unreported_; }
  // The tokens released since the last report, rounded down.
  [[nodiscard]] Tokens get_released_tokens() const {
    return kCanonicalScale.floor_tokens(released_tokens_);
  }
  // Increases whenever a lease expires or is invalidated, which discards its escrowed tokens.
  [[nodiscard]] std::uint32_t get_lease_generation() const { return lease_generation_; }
  // The time until the leased rate provides `cost`; kForever if it cannot.
  [[nodiscard]] Duration get_time_until(Tokens cost) const;

  void spend(Tokens cost) {
    scaled_unfilled_ += limit_.to_scaled(cost);
    unfilled_ += cost;
  }
  // The capacity of escrowed tokens is not refilled or released until release_escrow().
  void escrow_tokens(Tokens cost);
  void add_escrowed_tokens(Tokens capacity) { escrowed_tokens_ += capacity; }
  void release_escrow(Tokens cost);

  void renew_lease(const Lease& lease, Time requested_at, Time now);
  // Releases everything beyond these maximums. With no rate left, it also releases unfilled
  // capacity.
  void trim_lease(Tokens max_capacity, Tokens max_tokens, RateFraction max_rate);
  void release_lease() { trim_lease({}, {}, {}); }
  // Releases every token, including a partly refilled one, but keeps the rate.
  void release_tokens();
  // For a new epoch: its coordinator takes the unspent tokens, and grants a new lease.
  void invalidate_lease();
  void expire_lease();
  // Writes what is leased, and moves the tokens released since the last report into `report`.
  void write_report(BucketReport& report);

 private:
  // The local clock may run fast, and the refill must not.
  static Duration to_drift_adjusted_time(Time time) {
    return time.time_since_epoch() - time.time_since_epoch() / kDriftDivisor;
  }

  void set_unfilled(ScaledTokens scaled_unfilled) {
    scaled_unfilled_ = scaled_unfilled;
    unfilled_ = limit_.ceil_tokens(scaled_unfilled);
  }

  ScaledTokens scaled_unfilled_;
  // `scaled_unfilled_` rounded up, which saves each check a 128-bit division.
  Tokens unfilled_;
  Tokens capacity_;
  RateFraction rate_;
  Time updated_at_;
  Time expires_at_ = kNever;
  Limit limit_;
  Tokens escrowed_tokens_;
  ScaledTokens released_tokens_;  // In kCanonicalScale.
  bool release_unreported_ = false;
  std::uint32_t lease_generation_ = 0;
};

}  // namespace allot::agent
