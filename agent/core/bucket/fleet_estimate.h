#pragma once

#include "common/wire/messages.h"

namespace allot::agent {

// An estimate, from the last grant, of the bucket's tokens outside this agent's lease. Not
// thread-safe.
class FleetEstimate {
 public:
  // `leased_tokens` is the part of `grant.remaining` that this agent holds.
  void apply_grant(const Grant& grant, Tokens leased_tokens, Time requested_at, Time now);
  // Call when tokens may have been returned, or the limit has changed.
  void clear_exhaustion() { exhausted_until_ = {}; }
  void reset() { *this = FleetEstimate{}; }

  [[nodiscard]] bool is_known() const { return last_received_at_ != Time(); }
  [[nodiscard]] bool is_recent(Time now) const {
    return is_known() && now < last_received_at_ + 2 * kReportInterval;
  }
  [[nodiscard]] Tokens get_remote_tokens() const { return remote_tokens_; }
  // An upper bound on the remote tokens at `now`.
  [[nodiscard]] Tokens get_max_remote_tokens(const Limit& limit, Time now) const;
  [[nodiscard]] bool has_min_remaining(Tokens min_remaining, Time now) const {
    return is_recent(now) && min_remaining <= min_pool_tokens_;
  }
  [[nodiscard]] Duration get_time_until_full(Time now) const {
    return get_remaining_time(full_at_, now);
  }
  // A lower bound on the coordinator's clock at `now`.
  [[nodiscard]] Time get_coordinator_time(Time now) const;

  [[nodiscard]] bool is_exhausted(Time now) const { return now < exhausted_until_; }
  [[nodiscard]] bool is_contended() const { return contended_; }
  // Whether to deny `amount` without a lease request. False for a retry that obeys the retry hint.
  [[nodiscard]] bool should_deny(Tokens amount, Time now) const {
    return is_exhausted(now) && amount > max_available_cost_ &&
           !(now >= retry_hint_at_ && amount <= retry_hint_tokens_);
  }
  // The time until the fleet has `amount` and the exhaustion interval is over.
  [[nodiscard]] Duration compute_retry_delay(Tokens amount, const Limit& limit, Time now) const;
  void record_retry_hint(Tokens amount, Time retry_at) {
    retry_hint_tokens_ = amount;
    retry_hint_at_ = retry_at;
  }

 private:
  Tokens remote_tokens_;
  Time full_at_;
  Time exhausted_until_;
  Tokens max_available_cost_;
  bool contended_ = false;
  Tokens denied_cost_;
  Time denied_cost_retry_at_;
  Tokens retry_hint_tokens_;
  Time retry_hint_at_;
  Time last_received_at_;
  Time coordinator_time_;
  Tokens min_pool_tokens_;
};

}  // namespace allot::agent
