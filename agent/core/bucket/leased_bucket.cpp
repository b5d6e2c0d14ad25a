#include "agent/core/bucket/leased_bucket.h"

#include <algorithm>

#include "common/base/invariant.h"

namespace allot::agent {

Duration LeasedBucket::get_time_until(Tokens cost) const {
  if (cost > capacity_) return kForever;
  const Duration wait =
      limit_.compute_refill_time(rate_, scaled_unfilled_ - limit_.to_scaled(capacity_ - cost));
  return wait >= get_remaining_time(expires_at_, updated_at_)
             ? kForever
             : add_drift_margin(add_drift_margin(wait));
}

void LeasedBucket::escrow_tokens(Tokens cost) {
  invariant(cost <= get_tokens(), "escrow_tokens: cost exceeds the leased tokens");
  capacity_ -= cost;
  escrowed_tokens_ += cost;
}

void LeasedBucket::release_escrow(Tokens cost) {
  invariant(cost <= escrowed_tokens_, "release_escrow: cost exceeds the escrowed tokens");
  escrowed_tokens_ -= cost;
  capacity_ += cost;
}

void LeasedBucket::renew_lease(const Lease& lease, Time requested_at, Time now) {
  if (lease.limit != limit_) {
    release_lease();
    limit_ = lease.limit;
  }
  capacity_ += lease.increment.capacity;
  set_unfilled(scaled_unfilled_ + limit_.to_scaled(lease.increment.capacity) -
               lease.increment.tokens);
  rate_ = std::min(kFullRate, rate_ + lease.increment.rate);
  updated_at_ = std::max(updated_at_, now);
  expires_at_ = requested_at + lease.duration;
}

void LeasedBucket::trim_lease(Tokens max_capacity, Tokens max_tokens, RateFraction max_rate) {
  if (!capacity_ && !rate_) return;
  const Tokens tokens = get_tokens();
  const Tokens surplus = std::max(Tokens(), tokens - max_tokens);
  const RateFraction rate = std::min(rate_, max_rate);
  const Tokens kept_tokens = tokens - surplus;
  // With a rate, one token of capacity is kept for the partly refilled token.
  const Tokens capacity =
      rate ? std::min(capacity_ - surplus, std::max(max_capacity, kept_tokens + Tokens(1)))
           : kept_tokens;
  const ScaledTokens scaled_tokens = limit_.to_scaled(capacity_) - scaled_unfilled_;
  const ScaledTokens kept =
      std::min(scaled_tokens - limit_.to_scaled(surplus), limit_.to_scaled(capacity));
  released_tokens_ += rescale_floor(scaled_tokens - kept, limit_, kCanonicalScale);
  // Releasing only unfilled capacity needs no early report while the lease continues.
  release_unreported_ |= surplus || rate != rate_ || (!rate && capacity != capacity_);
  set_unfilled(limit_.to_scaled(capacity) - kept);
  capacity_ = capacity;
  rate_ = rate;
}

void LeasedBucket::release_tokens() {
  const ScaledTokens scaled_tokens = limit_.to_scaled(capacity_) - scaled_unfilled_;
  if (!scaled_tokens) return;
  released_tokens_ += rescale_floor(scaled_tokens, limit_, kCanonicalScale);
  capacity_ -= limit_.ceil_tokens(scaled_tokens);
  set_unfilled(limit_.to_scaled(capacity_));
  release_unreported_ = true;
}

void LeasedBucket::invalidate_lease() {
  release_lease();
  escrowed_tokens_ = {};
  ++lease_generation_;
}

void LeasedBucket::expire_lease() {
  const std::uint32_t next = lease_generation_ + 1;
  *this = LeasedBucket{};
  lease_generation_ = next;
}

void LeasedBucket::write_report(BucketReport& report) {
  if (!rate_) trim_lease({}, kMaxTokens, {});
  report.leased_capacity = std::min(kMaxTokens, capacity_ + escrowed_tokens_);
  report.unspent_tokens = get_tokens();
  report.rate = rate_;
  report.released_tokens = std::exchange(released_tokens_, {});
  release_unreported_ = false;
}

}  // namespace allot::agent
