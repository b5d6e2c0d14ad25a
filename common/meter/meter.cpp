#include "common/meter/meter.h"

namespace allot {
namespace {

constexpr std::size_t kMaxMinimumSamples = 32;

// `reference_time` is the time of the last refill. With the refund history enabled, `spend_samples`
// are the minima of `spent`, each lower than all that follow it.
class TokenBucketMeter final : public Meter {
  void advance(MeterState& state, const Limit& limit, ClockReading clock,
               RateFraction rate) const override {
    if (state.clamped.amount) [[unlikely]] {
      refill_clamped(state, limit, clock.now - state.reference_time, rate);
    }
    state.spent -= limit.compute_refill(rate, clock.now - state.reference_time, state.spent);
    state.reference_time = std::max(state.reference_time, clock.now);
  }

  void record_spend(MeterState& state, const Limit& limit, ScaledTokens amount,
                    ClockReading clock) const override {
    if (!state.spend_samples.empty())
      record_minimum(state.spend_samples, {clock.now, limit.floor_tokens(state.spent)});
    state.spent += amount;
  }

  // Without the refunded spend, the refill might have overflowed since `spent_at`; that part is not
  // credited. The overflow is bounded by both the refill and the minimum of `spent` since then.
  void refund(MeterState& state, const Limit& limit, Tokens amount, Time spent_at,
              ClockReading clock) const override {
    const ScaledTokens scaled_amount = limit.to_scaled(amount);
    ScaledTokens credit =
        scaled_amount - limit.compute_refill(kFullRate, clock.now - spent_at, scaled_amount);
    if (!state.spend_samples.empty()) {
      ScaledTokens min_spent = scaled_amount;
      for (SpendSample& minimum : state.spend_samples) {
        if (minimum.timestamp <= spent_at) continue;
        min_spent = std::min(min_spent, limit.to_scaled(minimum.tokens));
        minimum.tokens = std::max(Tokens(), minimum.tokens - amount);
      }
      credit = std::max(credit, min_spent);
    }
    state.spent -= std::min(credit, state.spent);
  }

  [[nodiscard]] Duration compute_wait_time(const MeterState& state, const Limit& limit,
                                           ScaledTokens max_spent,
                                           ClockReading /*clock*/) const override {
    return limit.compute_refill_time(kFullRate, state.spent - max_spent);
  }

  // Reduces the clamped amount by the overflowing refill, and by the old rate's excess over the
  // new.
  static void refill_clamped(MeterState& state, const Limit& limit, Duration elapsed,
                             RateFraction rate) {
    ScaledTokens& amount = state.clamped.amount;
    amount -= std::max(ScaledTokens(),
                       limit.compute_refill(rate, elapsed, state.spent + amount) - state.spent);
    const double surplus_tokens =
        std::max(0.0, state.clamped.rate_per_second - limit.get_rate_per_second()) *
        to_seconds(elapsed);
    const double surplus = surplus_tokens * static_cast<double>(limit.get_scale());
    if (surplus <= 0) return;
    amount = surplus < amount.to_double() ? amount - ScaledTokens(static_cast<__int128>(surplus))
                                          : ScaledTokens();
  }

  static void record_minimum(std::vector<SpendSample>& minima, SpendSample minimum) {
    while (!minima.empty() && minima.back().tokens >= minimum.tokens) minima.pop_back();
    minima.push_back(minimum);
    if (minima.size() <= kMaxMinimumSamples) return;
    // Merges the two closest samples into one with the lower amount and the later timestamp. The
    // first sample is kept, because it records the start of the history.
    const auto get_difference = [&](std::size_t n) {
      return minima[n + 1].tokens - minima[n].tokens;
    };
    std::size_t closest = 1;
    for (std::size_t n = 2; n + 1 < minima.size(); ++n)
      closest = get_difference(n) < get_difference(closest) ? n : closest;
    minima[closest + 1].tokens = std::min(minima[closest].tokens, minima[closest + 1].tokens);
    minima.erase(minima.begin() + static_cast<std::ptrdiff_t>(closest));
  }
};

// `reference_time` is the window's end on the wall clock, so setting the clock back reopens no
// window. The only spend sample records when the refund history was enabled.
class FixedWindowMeter final : public Meter {
  [[nodiscard]] MeterState make_state(const Limit& limit, ClockReading clock) const override {
    return {.reference_time =
                Time(compute_window(limit, clock.get_wall_time()).end.time_since_epoch())};
  }

  void advance(MeterState& state, const Limit& limit, ClockReading clock,
               RateFraction /*rate*/) const override {
    if (clock.get_wall_time() >= get_window_end(state)) state = make_state(limit, clock);
  }

  void record_spend(MeterState& state, const Limit& /*limit*/, ScaledTokens amount,
                    ClockReading /*clock*/) const override {
    state.spent += amount;
  }

  void refund(MeterState& state, const Limit& limit, Tokens amount, Time spent_at,
              ClockReading clock) const override {
    if (clock.with_time(spent_at).get_wall_time() <
        compute_window(limit, get_window_end(state) - Duration(1)).begin)
      return;
    state.spent -= std::min(limit.to_scaled(amount), state.spent);
  }

  [[nodiscard]] Duration compute_wait_time(const MeterState& state, const Limit& /*limit*/,
                                           ScaledTokens max_spent,
                                           ClockReading clock) const override {
    return state.spent <= max_spent ? Duration() : get_window_end(state) - clock.get_wall_time();
  }

  void apply_limit_change(MeterState& state, const Limit& from, const Limit& to,
                          ClockReading clock) const override {
    if (from.period != to.period || from.monthly != to.monthly || from.time_zone != to.time_zone) {
      state.reference_time = make_state(to, clock).reference_time;
    }
  }

  static WallTime get_window_end(const MeterState& state) {
    return WallTime(state.reference_time.time_since_epoch());
  }
};

// `spend_samples` are timestamped counts, oldest first. `reference_time` is the state's creation
// time.
class SlidingMeter : public Meter {
  void enable_refund_history(MeterState& /*state*/, ClockReading /*clock*/) const override {}
  [[nodiscard]] bool has_history_since(const MeterState& state, Time time) const override {
    return state.reference_time <= time;
  }

 protected:
  static void add_sample(MeterState& state, Time timestamp, ScaledTokens amount) {
    if (state.spend_samples.empty() || state.spend_samples.back().timestamp < timestamp)
      state.spend_samples.push_back({timestamp, {}});
    state.spend_samples.back().tokens += Tokens(static_cast<std::int64_t>(amount.count()));
    state.spent += amount;
  }

  // Removes the tokens that expire first, which is conservative whichever ones were actually spent.
  static Tokens remove_tokens(MeterState& state, Time earliest, Tokens amount) {
    Tokens removed;
    for (SpendSample& sample : state.spend_samples) {
      const Tokens removed_from_sample =
          sample.timestamp < earliest ? Tokens() : std::min(sample.tokens, amount - removed);
      sample.tokens -= removed_from_sample;
      removed += removed_from_sample;
    }
    std::erase_if(state.spend_samples, [](const SpendSample& sample) { return !sample.tokens; });
    return removed;
  }
};

// A sample is the count of one period, timestamped at its start. It has full weight until the
// period ends, then decays linearly over the next. The weight is rounded down: rounding up would
// deny one of the evenly spaced checks of a client that stays within the limit.
class SlidingWindowMeter final : public SlidingMeter {
  void advance(MeterState& state, const Limit& limit, ClockReading clock,
               RateFraction /*rate*/) const override {
    std::erase_if(state.spend_samples, [&](const SpendSample& sample) {
      return sample.timestamp + 2 * limit.period <= clock.now;
    });
    state.spent = {};
    for (const SpendSample& sample : state.spend_samples) {
      const auto remaining =
          std::min(limit.period, sample.timestamp + 2 * limit.period - clock.now).count();
      state.spent += limit.to_scaled(sample.tokens) * remaining / limit.period.count();
    }
  }

  void record_spend(MeterState& state, const Limit& limit, ScaledTokens amount,
                    ClockReading clock) const override {
    add_sample(state, get_period_start(state, limit, clock.now), amount);
  }

  void refund(MeterState& state, const Limit& limit, Tokens amount, Time spent_at,
              ClockReading clock) const override {
    // The samples' periods cannot be computed from `spent_at`: a previous owner's had another
    // phase.
    const bool has_earlier_sample =
        !state.spend_samples.empty() && state.spend_samples.front().timestamp <= spent_at;
    if (spent_at + limit.period <= clock.now && !has_earlier_sample) return;
    remove_tokens(state,
                  spent_at == kUnknownSpendTime ? Time() : spent_at - limit.period + Duration(1),
                  amount);
    advance(state, limit, clock, kFullRate);
  }

  [[nodiscard]] Duration compute_wait_time(const MeterState& state, const Limit& limit,
                                           ScaledTokens max_spent,
                                           ClockReading clock) const override {
    if (state.spent <= max_spent) return {};
    ScaledTokens later_spent;
    for (const SpendSample& sample : state.spend_samples)
      later_spent += limit.to_scaled(sample.tokens);
    for (const SpendSample& sample : state.spend_samples) {
      later_spent -= limit.to_scaled(sample.tokens);
      if (later_spent > max_spent) continue;
      const ScaledTokens remaining =
          ((max_spent - later_spent + ScaledTokens(1)) * limit.period.count() - ScaledTokens(1)) /
          sample.tokens.count();
      const Duration time_before_expiry(static_cast<std::int64_t>(remaining.count()));
      return get_remaining_time(sample.timestamp + 2 * limit.period - time_before_expiry,
                                clock.now);
    }
    return kForever;
  }

  // Periods of different lengths do not align, so all spending moves into the current period.
  void apply_limit_change(MeterState& state, const Limit& from, const Limit& to,
                          ClockReading clock) const override {
    if (from.period == to.period) return;
    const ScaledTokens spent = state.spent;
    state = make_state(to, clock);
    spend(state, to, spent, clock);
  }

  // Aligns with the existing samples, which a previous owner's clock may have timestamped.
  // Overlapping periods would decay simultaneously, and so too fast.
  static Time get_period_start(const MeterState& state, const Limit& limit, Time now) {
    const Time origin = state.spend_samples.empty() ? Time() : state.spend_samples.back().timestamp;
    return now - (now - origin) % limit.period;
  }
};

// Above this sample count, timestamps are rounded up to a multiple of period / kMaxExactSamples.
// That bounds the log at about twice this count, and errs only towards denial.
constexpr std::int64_t kMaxExactSamples = 256;

// A sample is the amount spent at one time. It expires after one period.
class SlidingLogMeter final : public SlidingMeter {
  void advance(MeterState& state, const Limit& limit, ClockReading clock,
               RateFraction /*rate*/) const override {
    auto sample = state.spend_samples.begin();
    for (; sample != state.spend_samples.end() && sample->timestamp + limit.period <= clock.now;
         ++sample) {
      state.spent -= limit.to_scaled(sample->tokens);
    }
    state.spend_samples.erase(state.spend_samples.begin(), sample);
  }

  void record_spend(MeterState& state, const Limit& limit, ScaledTokens amount,
                    ClockReading clock) const override {
    const Duration step = limit.period / kMaxExactSamples;
    const Time rounded = clock.now + step - clock.now.time_since_epoch() % step;
    add_sample(state, std::ssize(state.spend_samples) < kMaxExactSamples ? clock.now : rounded,
               amount);
  }

  void refund(MeterState& state, const Limit& limit, Tokens amount, Time spent_at,
              ClockReading clock) const override {
    if (spent_at + limit.period <= clock.now) return;
    state.spent -= limit.to_scaled(
        remove_tokens(state, spent_at == kUnknownSpendTime ? Time() : spent_at, amount));
  }

  [[nodiscard]] Duration compute_wait_time(const MeterState& state, const Limit& limit,
                                           ScaledTokens max_spent,
                                           ClockReading clock) const override {
    if (state.spent <= max_spent) return {};
    ScaledTokens later_spent = state.spent;
    for (const SpendSample& sample : state.spend_samples) {
      later_spent -= limit.to_scaled(sample.tokens);
      if (later_spent <= max_spent)
        return get_remaining_time(sample.timestamp + limit.period, clock.now);
    }
    return kForever;
  }
};

// Records no spending: tickets acquire permits and release all of them.
class ConcurrencyMeter final : public Meter {
  void advance(MeterState& /*state*/, const Limit& /*limit*/, ClockReading /*clock*/,
               RateFraction /*rate*/) const override {}
  void record_spend(MeterState& /*state*/, const Limit& /*limit*/, ScaledTokens /*amount*/,
                    ClockReading /*clock*/) const override {}
  void refund(MeterState& /*state*/, const Limit& /*limit*/, Tokens /*amount*/, Time /*spent_at*/,
              ClockReading /*clock*/) const override {}
  [[nodiscard]] Duration compute_wait_time(const MeterState& /*state*/, const Limit& /*limit*/,
                                           ScaledTokens /*max_spent*/,
                                           ClockReading /*clock*/) const override {
    return {};
  }
};

constexpr TokenBucketMeter kTokenBucketMeter;
constexpr FixedWindowMeter kFixedWindowMeter;
constexpr SlidingWindowMeter kSlidingWindowMeter;
constexpr SlidingLogMeter kSlidingLogMeter;
constexpr ConcurrencyMeter kConcurrencyMeter;

}  // namespace

Tokens clamp_to_burst(MeterState& state, const Limit& limit, Tokens burst, Tokens max_amount) {
  if (limit.kind != Kind::kTokenBucket) return {};
  const ScaledTokens excess =
      std::clamp(state.spent - limit.to_scaled(burst), ScaledTokens(), limit.to_scaled(max_amount));
  state.spent -= excess;
  state.clamped.amount = std::min(state.clamped.amount + excess, limit.to_scaled(kMaxTokens));
  if (excess) state.spend_samples.clear();  // What is clamped must not be refunded as well.
  return limit.ceil_tokens(excess);
}

Tokens apply_burst_change(MeterState& state, const Limit& limit, double old_per_second,
                          Tokens old_burst, Tokens new_burst) {
  if (limit.kind != Kind::kTokenBucket) return {};
  ClampedSpend& clamped = state.clamped;
  if (new_burst < old_burst) {
    clamped.rate_per_second =
        std::max(old_per_second, clamped.amount ? clamped.rate_per_second : 0);
    return clamp_to_burst(state, limit, new_burst, old_burst - new_burst);
  }
  const ScaledTokens restored = std::min(clamped.amount, limit.to_scaled(new_burst - old_burst));
  clamped.amount -= restored;
  state.spent += restored;
  return {};
}

const Meter& Meter::get(const Limit& limit) {
  switch (limit.kind) {
    case Kind::kTokenBucket:
      return kTokenBucketMeter;
    case Kind::kFixedWindow:
      return kFixedWindowMeter;
    case Kind::kSlidingWindow:
      return kSlidingWindowMeter;
    case Kind::kSlidingLog:
      return kSlidingLogMeter;
    case Kind::kConcurrency:
      break;
  }
  return kConcurrencyMeter;
}

MeterState Meter::make_state(const Limit& /*limit*/, ClockReading clock) const {
  return {.reference_time = clock.now};
}

void Meter::spend(MeterState& state, const Limit& limit, ScaledTokens amount,
                  ClockReading clock) const {
  amount = std::min(amount, limit.to_scaled(kMaxSpent) - state.spent);
  if (amount > ScaledTokens()) record_spend(state, limit, amount, clock);
}

void Meter::enable_refund_history(MeterState& state, ClockReading clock) const {
  if (state.spend_samples.empty()) state.spend_samples.push_back({clock.now, Tokens()});
}

bool Meter::has_history_since(const MeterState& state, Time time) const {
  return !state.spend_samples.empty() && state.spend_samples.front().timestamp <= time;
}

void Meter::apply_limit_change(MeterState& state, const Limit& from, const Limit& to,
                               ClockReading /*clock*/) const {
  state.spent = rescale_ceil(state.spent, from, to);
  state.clamped.amount = rescale_ceil(state.clamped.amount, from, to);
}

const MeterState& TierPreview::update(const Limit& limit, const MeterState& state,
                                      const Limit& tier_limit, ClockReading clock,
                                      RateFraction rate) {
  const Meter& meter = Meter::get(limit);
  MeterState converted = state;
  meter.apply_limit_change(converted, limit, tier_limit, clock);
  if (limit == expected_limit_ && tier_limit == limit_) {
    meter.advance(expected_state_, limit, clock, rate);
    meter.advance(state_, tier_limit, clock, rate);
    if (expected_state_.spent == state.spent && state_.spent < converted.spent) return state_;
  }
  expected_limit_ = limit;
  expected_state_ = state;
  limit_ = tier_limit;
  return state_ = std::move(converted);
}

}  // namespace allot
