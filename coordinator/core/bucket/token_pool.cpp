#include "coordinator/core/bucket/token_pool.h"

#include <algorithm>
#include <cmath>

#include "common/base/invariant.h"

namespace allot::coordinator {

Duration TokenPool::compute_refill_time(Tokens amount, Tokens spent_on_lease) const {
  if (amount > get_limit().capacity) return kForever;
  const ScaledTokens max_amount = get_limit().to_scaled(get_limit().capacity - amount);
  if (!spent_on_lease) return compute_wait_time(max_amount);
  MeteredBucket worst_case = *this;
  worst_case.spend(get_limit().to_scaled(spent_on_lease));
  return worst_case.compute_wait_time(max_amount);
}

void TokenPool::spend(Tokens amount) {
  MeteredBucket::spend(get_limit().to_scaled(amount));
  ++change_count_;
}

void TokenPool::refund(const Refund& refund, double max_per_second) {
  Limit limit = get_limit();
  if (max_per_second > limit.get_rate_per_second())
    limit.tokens = clamp_to_tokens(std::ceil(max_per_second * to_seconds(limit.period)));
  Meter::get(limit).refund(get_state(), limit, refund.tokens, refund.spent_at, get_clock());
  ++change_count_;
}

bool TokenPool::enable_refund_history() {
  const std::size_t sample_count = get_state().spend_samples.size();
  MeteredBucket::enable_refund_history();
  return get_state().spend_samples.size() != sample_count;
}

void TokenPool::reset() {
  MeteredBucket::reset();
  ++change_count_;
}

void TokenPool::assign_meter_state(const Limit& limit, MeterState meter_state) {
  invariant(!is_leased(), "assign_meter_state() called on a pool with leases");
  const ClockReading clock = get_clock();
  MeteredBucket::operator=({limit, std::move(meter_state)});
  advance_time(clock);
  ++change_count_;
}

void TokenPool::apply_limit_change(const Limit& limit, bool clamp) {
  if (limit == get_limit()) return;
  const Limit previous = get_limit();
  const double slowdown = previous.get_rate_per_second() / limit.get_rate_per_second();
  clampable_tokens_ =
      clamp ? std::max(Tokens(), clampable_tokens_ + previous.capacity - limit.capacity) : Tokens();
  for (auto& [holder, lease] : leases_) {
    update_lease(lease, [&](AgentLease& updated) {
      updated.stale = true;
      updated.clamped = clampable_tokens_ > Tokens();
      if (!updated.accounted_rate || slowdown <= 1) return;
      const double scaled_rate = std::ceil(updated.accounted_rate.to_double() * slowdown) + 1;
      updated.accounted_rate =
          scaled_rate < kFullRate.to_double() ? RateFraction(std::llround(scaled_rate)) : kFullRate;
    });
  }
  set_limit(limit);
  if (clamp) {
    clampable_tokens_ -= apply_burst_change(get_state(), limit, previous.get_rate_per_second(),
                                            previous.capacity, limit.capacity);
    clampable_tokens_ = std::max(Tokens(), clampable_tokens_);
  }
  ++change_count_;
}

void TokenPool::update_totals(const AgentLease& lease, int sign) {
  leased_capacity_ += lease.capacity * sign;
  unspent_tokens_ += lease.unspent_tokens * sign;
  accounted_rate_ += lease.accounted_rate * sign;
  extra_fallback_ += lease.extra_fallback * sign;
  if (lease.demand <= 0) return;
  scaled_demand_ += static_cast<__int128>(std::ceil(lease.demand * kDemandScale)) * sign;
  hot_agent_count_ += sign;
}

// `returned` comes from the agent, so it is capped at the capacity that the lease releases.
void TokenPool::shrink_lease(AgentLease& lease, Tokens capacity, RateFraction rate,
                             ScaledTokens returned) {
  const ScaledTokens released = get_limit().to_scaled(lease.capacity - capacity);
  MeteredBucket::spend(released - std::min(released, returned));
  if (released > returned) ++change_count_;
  if (lease.clamped)
    clampable_tokens_ -=
        clamp_to_burst(get_state(), get_limit(), get_limit().capacity, clampable_tokens_);
  lease.accounted_rate = rate ? lease.accounted_rate - (lease.rate - rate) : RateFraction();
  lease.capacity = capacity;
  lease.rate = rate;
}

Tokens TokenPool::reclaim_released(const AgentLease& lease, const BucketReport& report) {
  AgentLease& updated = get_mutable(lease);
  if (!updated.is_active()) updated.expires_at = get_clock().now + kLeaseTtl;
  updated.last_received_at = get_clock().now;
  if (report.demand == 0) updated.granted_extra_fallback = {};
  if (report.type != BucketReport::Type::kReleaseWithRequestInFlight) {
    updated.capacity_in_flight = {};
    updated.rate_in_flight = {};
  }
  const Tokens capacity =
      std::min(updated.capacity, report.leased_capacity + updated.capacity_in_flight);
  const RateFraction rate = std::min(updated.rate, report.rate + updated.rate_in_flight);
  const ScaledTokens max_amount = kCanonicalScale.to_scaled(updated.capacity - capacity);
  const ScaledTokens returned =
      rescale_floor(std::min(report.released_tokens, max_amount), kCanonicalScale, get_limit());
  if (report.demand > 1.5 * updated.demand || 1.5 * report.demand < updated.demand)
    updated.demand_changed_at = get_clock().now;
  update_totals(updated, -1);
  shrink_lease(updated, capacity, rate, returned);
  updated.unspent_tokens = std::min(capacity, report.unspent_tokens + updated.capacity_in_flight);
  updated.demand = report.demand;
  if (get_traits().uses_permits)
    updated.capacity = std::min(kMaxTokens, updated.capacity + report.unleased_permits);
  if (report.type == BucketReport::Type::kLeaseRequest || report.demand == 0)
    updated.extra_fallback = updated.granted_extra_fallback;
  update_totals(updated, 1);
  if (!updated.rate) updated.stale = false;
  return get_limit().floor_tokens(returned);
}

void TokenPool::reconcile_recovered_lease(const AgentLease& lease, const BucketReport& report,
                                          Tokens adopted) {
  const Tokens accounted =
      adopted + kCanonicalScale.floor_tokens(
                    std::min(report.released_tokens, kCanonicalScale.to_scaled(lease.capacity)));
  update_lease(
      lease, [&](AgentLease& updated) { updated.capacity -= std::min(accounted, lease.capacity); });
}

void TokenPool::expire_lease(const AgentLease& lease) {
  update_lease(lease, [&](AgentLease& updated) {
    shrink_lease(updated, Tokens(), RateFraction(), ScaledTokens());
    updated.unspent_tokens = {};
    updated.demand = 0;
    updated.stale = updated.clamped = false;
  });
}

LeaseIncrement TokenPool::grow_lease(const AgentLease& lease, const AllocationTarget& target,
                                     Tokens escrowed) {
  const Tokens zero;
  const Tokens tokens = std::clamp(target.tokens - lease.unspent_tokens, zero,
                                   std::max(zero, get_available_tokens()));
  const Tokens desired =
      target.tokens + target.unfilled_capacity + escrowed - lease.capacity - tokens;
  const RateFraction available_rate =
      lease.stale ? RateFraction() : std::max(RateFraction(), kFullRate - accounted_rate_);
  const RateFraction rate = std::clamp(target.rate - lease.rate, RateFraction(), available_rate);
  const bool refills = (lease.rate || rate) && get_available_tokens() >= zero;
  const Tokens unfilled =
      refills ? std::clamp(desired, zero, get_limit().floor_tokens(get_state().spent)) : zero;
  get_state().spent -= get_limit().to_scaled(unfilled);
  update_lease(lease, [&](AgentLease& updated) {
    updated.capacity += tokens + unfilled;
    updated.unspent_tokens += tokens;
    updated.rate += rate;
    updated.accounted_rate += rate;
    updated.capacity_in_flight += tokens + unfilled;
    updated.rate_in_flight += rate;
    if (tokens) updated.granted_at = get_clock().now;
    if (tokens || unfilled) updated.clamped = false;
  });
  invariant(!(tokens || unfilled) || get_available_tokens() >= zero,
            "leased more capacity than is available");
  invariant(!rate || accounted_rate_ <= kFullRate, "leased more than the full rate");
  return {tokens + unfilled, get_limit().to_scaled(tokens), rate};
}

void TokenPool::escrow_tokens(const AgentLease& lease, Tokens cost) {
  invariant(cost <= get_available_tokens(), "escrowed more tokens than are available");
  update_lease(lease, [&](AgentLease& updated) {
    updated.capacity += cost;
    updated.capacity_in_flight += cost;
    updated.clamped = false;
  });
}

void TokenPool::grant_extra_fallback(const AgentLease& lease, RateFraction fraction) {
  update_lease(lease, [&](AgentLease& updated) {
    updated.granted_extra_fallback = fraction;
    updated.extra_fallback = std::max(updated.extra_fallback, fraction);
  });
}

void TokenPool::add_recovered_lease(Tokens capacity, Time expires_at) {
  update_lease(leases_[kRecoveredLeaseHolder], [&](AgentLease& lease) {
    lease.capacity = capacity;
    lease.rate = lease.accounted_rate = get_traits().has_refill_rate ? kFullRate : RateFraction();
    lease.expires_at = lease.timer_at = expires_at;
  });
}

void TokenPool::erase_lease(Incarnation holder) {
  extra_fallback_ -= leases_.at(holder).extra_fallback;
  leases_.erase(holder);
}

}  // namespace allot::coordinator
