#include "agent/core/bucket/fleet_estimate.h"

#include <algorithm>

namespace allot::agent {

void FleetEstimate::apply_grant(const Grant& grant, Tokens leased_tokens, Time requested_at,
                                Time now) {
  remote_tokens_ = std::max(Tokens(), grant.remaining - leased_tokens);
  min_pool_tokens_ = grant.min_pool_tokens;
  full_at_ = add_duration(now, grant.time_to_full);
  last_received_at_ = now;
  coordinator_time_ = grant.coordinator_time;
  clear_exhaustion();
  if (!grant.exhaustion) return;
  // Counted from `requested_at`, the interval ends no later than the tokens become available.
  exhausted_until_ =
      add_duration(grant.exhaustion->contended ? now : requested_at, grant.exhaustion->duration);
  max_available_cost_ = grant.exhaustion->max_available_cost;
  contended_ = grant.exhaustion->contended;
  denied_cost_ = grant.exhaustion->cost;
  denied_cost_retry_at_ = add_duration(now, grant.exhaustion->retry_after);
}

Tokens FleetEstimate::get_max_remote_tokens(const Limit& limit, Time now) const {
  if (!is_known() || now >= full_at_) return limit.capacity;
  if (get_traits(limit.kind).has_calendar_windows) return remote_tokens_;
  return remote_tokens_ +
         clamp_to_tokens(limit.get_rate_per_second() * to_seconds(now - last_received_at_));
}

Time FleetEstimate::get_coordinator_time(Time now) const {
  return coordinator_time_ + std::max(Duration(), subtract_drift_margin(now - last_received_at_));
}

Duration FleetEstimate::compute_retry_delay(Tokens amount, const Limit& limit, Time now) const {
  // Until the exhaustion interval ends, other agents may take the refill.
  Time retry_at = std::max(denied_cost_retry_at_, exhausted_until_);
  if (retry_at == kNever) return kForever;
  if (get_traits(limit.kind).has_refill_rate) {
    retry_at = add_duration(
        retry_at, limit.compute_refill_time(kFullRate, limit.to_scaled(amount - denied_cost_)));
  } else if (amount > denied_cost_) {
    retry_at = std::max(retry_at, full_at_);
  }
  return get_remaining_time(retry_at, now);
}

}  // namespace allot::agent
