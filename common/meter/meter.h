#pragma once

#include <vector>

#include "common/meter/limit.h"

namespace allot {

// A monotonic time and the wall clock's offset from it. Only a fixed window uses the wall clock.
struct ClockReading {
  Time now;
  Duration wall_offset{};

  [[nodiscard]] WallTime get_wall_time() const {
    return WallTime(now.time_since_epoch() + wall_offset);
  }
  [[nodiscard]] ClockReading with_time(Time other) const { return {other, wall_offset}; }
};

struct SpendSample {
  Time timestamp;
  Tokens tokens;
  bool operator==(const SpendSample&) const = default;
};

// A token bucket's spending above a lowered burst. It does not count under that burst, and counts
// again if the burst is raised before it would have been refilled.
struct ClampedSpend {
  ScaledTokens amount;
  double rate_per_second = 0;  // The refill rate before the burst was lowered.
  bool operator==(const ClampedSpend&) const = default;
};

// A bucket's spending that still counts against its limit. Created by Meter::make_state(). Each
// meter defines the meaning of `reference_time` and `spend_samples`.
struct MeterState {
  ScaledTokens spent;
  Time reference_time;
  std::vector<SpendSample> spend_samples;
  ClampedSpend clamped;

  [[nodiscard]] bool empty() const { return !spent && !clamped.amount; }
  bool operator==(const MeterState&) const = default;
};

// Clamps up to `max_amount` of what a token bucket has spent above `burst`. Returns that amount,
// rounded up.
Tokens clamp_to_burst(MeterState& state, const Limit& limit, Tokens burst, Tokens max_amount);
// Adjusts a token bucket whose burst has changed from `old_burst` to `new_burst`, after `state` has
// been converted to `limit`. It clamps or restores at most the difference, so that debt still
// counts. Returns the amount that it clamped.
Tokens apply_burst_change(MeterState& state, const Limit& limit, double old_per_second,
                          Tokens old_burst, Tokens new_burst);

// The maximum of MeterState::spent, including debt.
inline constexpr Tokens kMaxSpent = kMaxTokens * 1000;

// The `spent_at` of a refund whose spend time is unknown. Such a refund is credited in full.
inline constexpr Time kUnknownSpendTime{std::chrono::years(10'000)};

// The algorithm by which spending expires for one Kind. Meters are stateless and thread-safe. All
// methods except make_state() and advance() require a `state` that was advanced to `clock`.
class Meter {
 public:
  static const Meter& get(const Limit& limit);

  // Returns a state with nothing spent.
  [[nodiscard]] virtual MeterState make_state(const Limit& limit, ClockReading clock) const;
  // Expires spending up to `clock`. A token bucket refills at `rate`. An earlier `clock` undoes
  // nothing.
  virtual void advance(MeterState& state, const Limit& limit, ClockReading clock,
                       RateFraction rate) const = 0;
  void spend(MeterState& state, const Limit& limit, ScaledTokens amount, ClockReading clock) const;
  // Credits the part of `amount`, spent no earlier than `spent_at`, that still counts.
  virtual void refund(MeterState& state, const Limit& limit, Tokens amount, Time spent_at,
                      ClockReading clock) const = 0;
  // Starts the history that refunds require, with a first spend sample.
  virtual void enable_refund_history(MeterState& state, ClockReading clock) const;
  // Whether the history proves that `state` has not been reinitialized since `time`.
  [[nodiscard]] virtual bool has_history_since(const MeterState& state, Time time) const;
  // Returns the time until at most `max_spent` counts, with no further spending; may be kForever.
  [[nodiscard]] virtual Duration compute_wait_time(const MeterState& state, const Limit& limit,
                                                   ScaledTokens max_spent,
                                                   ClockReading clock) const = 0;
  // Converts `state` between two limits of the same kind, preserving its spending.
  virtual void apply_limit_change(MeterState& state, const Limit& from, const Limit& to,
                                  ClockReading clock) const;

  virtual ~Meter() = default;

 private:
  virtual void record_spend(MeterState& state, const Limit& limit, ScaledTokens amount,
                            ClockReading clock) const = 0;
};

// A key's meter state under a tier that its checks name but have not yet spent under.
//
// A key changes tier only when a check spends, so a peek or a denial does not modify its state. But
// a key that is denied under its new tier must recover at that tier's rate. The preview is
// therefore advanced with the real state from the first such check until the next spend. Not
// thread-safe.
class TierPreview {
 public:
  // Returns `state`, which is under `limit` and advanced to `clock`, converted to `tier_limit`. A
  // token bucket refills at `rate`.
  const MeterState& update(const Limit& limit, const MeterState& state, const Limit& tier_limit,
                           ClockReading clock, RateFraction rate);

 private:
  // Equal to the real limit and state if nothing has been spent since the preview began.
  Limit expected_limit_;
  MeterState expected_state_;
  Limit limit_;
  MeterState state_;
};

}  // namespace allot
