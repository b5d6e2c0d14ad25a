#pragma once

#include "common/meter/meter.h"

namespace allot {

// A meter state with its limit and the time that it was last advanced to. Every call but advance()
// is as of that time. It is the base of the coordinator's pool and the agent's local limiter.
// Not thread-safe.
class MeteredBucket {
 public:
  // With nothing spent.
  MeteredBucket(const Limit& limit, ClockReading clock)
      : limit_(limit), state_(get_meter().make_state(limit, clock)), clock_(clock) {}
  // Call advance() before any other method.
  MeteredBucket(const Limit& limit, MeterState state) : limit_(limit), state_(std::move(state)) {}

  [[nodiscard]] const Limit& get_limit() const { return limit_; }
  [[nodiscard]] const MeterState& get_state() const { return state_; }
  MeterState& get_state() { return state_; }
  [[nodiscard]] ClockReading get_clock() const { return clock_; }
  [[nodiscard]] Tokens get_spent_tokens() const { return limit_.ceil_tokens(state_.spent); }
  [[nodiscard]] bool has_history_since(Time time) const {
    return get_meter().has_history_since(state_, time);
  }
  // Returns how long until at most `max_spent` counts, at the full rate; kForever for never.
  [[nodiscard]] Duration compute_wait_time(ScaledTokens max_spent) const {
    return get_meter().compute_wait_time(state_, limit_, max_spent, clock_);
  }

  // A token bucket refills at `rate`.
  void advance(ClockReading clock, RateFraction rate) {
    get_meter().advance(state_, limit_, clock_ = clock, rate);
  }
  void spend(ScaledTokens amount) { get_meter().spend(state_, limit_, amount, clock_); }
  void refund(Tokens amount, Time spent_at) {
    get_meter().refund(state_, limit_, amount, spent_at, clock_);
  }
  void enable_refund_history() { get_meter().enable_refund_history(state_, clock_); }
  void reset() { state_ = get_meter().make_state(limit_, clock_); }
  // Keeps what was spent. `limit` must be of the same kind.
  void set_limit(const Limit& limit) {
    get_meter().apply_limit_change(state_, limit_, limit, clock_);
    limit_ = limit;
  }

 private:
  [[nodiscard]] const Meter& get_meter() const { return Meter::get(limit_); }

  Limit limit_;
  MeterState state_;
  ClockReading clock_;
};

}  // namespace allot
