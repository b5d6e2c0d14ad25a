#pragma once

#include <absl/time/time.h>
#include <stdckdint.h>

#include <algorithm>

#include "common/base/units.h"

namespace allot {

enum class Kind : std::uint8_t {
  kTokenBucket,
  kFixedWindow,
  kSlidingWindow,
  kSlidingLog,
  kConcurrency,
};

// The properties by which the cores treat a kind. At most one is set.
struct KindTraits {
  bool uses_permits = false;     // Tickets acquire and release tokens instead of spending them.
  bool has_refill_rate = false;  // It refills continuously, so rate can be leased.
  bool has_calendar_windows = false;  // Its state uses the wall clock.
  bool is_sliding = false;            // Each spend expires a fixed time after it is recorded.
};

constexpr KindTraits get_traits(Kind kind) {
  return {.uses_permits = kind == Kind::kConcurrency,
          .has_refill_rate = kind == Kind::kTokenBucket,
          .has_calendar_windows = kind == Kind::kFixedWindow,
          .is_sliding = kind == Kind::kSlidingWindow || kind == Kind::kSlidingLog};
}

inline constexpr Duration kMaxPeriod = std::chrono::days(366);

// The effective limit of one bucket, after its tier or override has been resolved.
struct Limit {
  Kind kind = Kind::kTokenBucket;
  bool monthly = false;    // Windows are calendar months, and `period` is their maximum length.
  bool unlimited = false;  // Agents allow every check without counting it.
  Tokens tokens;           // Per `period`.
  Tokens capacity;         // A token bucket's burst; `tokens` for the other kinds.
  Duration period = std::chrono::seconds(1);
  absl::TimeZone time_zone;

  // Returns the ScaledTokens per token, which is 1 except for a token bucket. It is at most 2^63,
  // and a token count is at most 2^60, so their product fits in 128 bits.
  [[nodiscard]] std::int64_t get_scale() const {
    return kind == Kind::kTokenBucket ? period.count() * kFullRate.count() : 1;
  }
  [[nodiscard]] ScaledTokens to_scaled(Tokens amount) const {
    return ScaledTokens(amount.count()) * get_scale();
  }
  [[nodiscard]] Tokens floor_tokens(ScaledTokens amount) const {
    const auto integer_part = static_cast<std::int64_t>(amount.count() / get_scale());
    return Tokens(to_scaled(Tokens(integer_part)) > amount ? integer_part - 1 : integer_part);
  }
  [[nodiscard]] Tokens ceil_tokens(ScaledTokens amount) const {
    return Tokens() - floor_tokens(ScaledTokens() - amount);
  }

  // Returns the amount that `rate` refills in `duration`, up to `max_amount`.
  [[nodiscard]] ScaledTokens compute_refill(RateFraction rate, Duration duration,
                                            ScaledTokens max_amount) const {
    if (duration <= Duration() || max_amount <= ScaledTokens()) return {};
    __int128 amount = 0;
    const __int128 refill_per_microsecond = static_cast<__int128>(tokens.count()) * rate.count();
    const bool overflow = ckd_mul(&amount, refill_per_microsecond, duration.count());
    return overflow || amount > max_amount.count() ? max_amount : ScaledTokens(amount);
  }
  // Returns the time in which `rate` refills `amount`, or kForever.
  [[nodiscard]] Duration compute_refill_time(RateFraction rate, ScaledTokens amount) const;

  // Returns the long-term rate in tokens per second; 0 for concurrency.
  [[nodiscard]] double get_rate_per_second() const;

  bool operator==(const Limit&) const = default;
};

// A scale of 2^32 per token, for amounts that must be independent of the period.
inline const Limit kCanonicalScale{.period = Duration(1 << 14)};

// Convert `amount` from the scale of `from` to that of `to`.
ScaledTokens rescale_ceil(ScaledTokens amount, const Limit& from, const Limit& to);
inline ScaledTokens rescale_floor(ScaledTokens amount, const Limit& from, const Limit& to) {
  return ScaledTokens() - rescale_ceil(ScaledTokens() - amount, from, to);
}

// Rounds down, and clamps to [0, kMaxTokens].
inline Tokens clamp_to_tokens(double tokens) {
  return Tokens(static_cast<std::int64_t>(std::clamp(tokens, 0.0, kMaxTokens.to_double())));
}
inline Duration clamp_to_duration(double seconds) {
  return Duration(clamp_to_tokens(seconds * 1e6).count());
}

// Returns kNever if `duration` is kForever.
constexpr Time add_duration(Time from, Duration duration) {
  return duration == kForever ? kNever : from + duration;
}
// Never negative. Returns kForever if `deadline` is kNever.
constexpr Duration get_remaining_time(Time deadline, Time now) {
  return deadline == kNever ? kForever : std::max(Duration(), deadline - now);
}

// A wall-clock time, as the time since 1970 in UTC.
using WallTime = std::chrono::sys_time<Duration>;

struct Window {
  WallTime begin;
  WallTime end;
};

// Returns the fixed window that contains `time`. Windows follow `limit.time_zone`: days
// start at midnight, weeks on Monday, and other periods count from the start of 1970.
Window compute_window(const Limit& limit, WallTime time);

}  // namespace allot
