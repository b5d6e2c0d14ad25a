#include "common/meter/limit.h"

#include <absl/time/civil_time.h>

namespace allot {
namespace {

using namespace std::chrono_literals;

absl::Time to_absl(WallTime time) { return absl::FromUnixMicros(time.time_since_epoch().count()); }
WallTime from_absl(absl::Time time) { return WallTime(Duration(absl::ToUnixMicros(time))); }

Duration floor_mod(Duration duration, Duration period) {
  return (duration % period + period) % period;
}

// A repeated local time maps to its first occurrence, and a skipped one to the transition.
WallTime to_earliest_wall_time(absl::CivilSecond local, const absl::TimeZone& zone) {
  return from_absl(absl::FromCivil(local, zone));
}

WallTime to_earliest_wall_time(Duration local, const absl::TimeZone& zone) {
  const auto local_seconds = std::chrono::floor<std::chrono::seconds>(local);
  return to_earliest_wall_time(absl::CivilSecond(1970) + local_seconds.count(), zone) +
         (local - local_seconds);
}

}  // namespace

Duration Limit::compute_refill_time(RateFraction rate, ScaledTokens amount) const {
  // Longer durations are clamped, so that sums of times cannot overflow.
  constexpr Duration kMaxRefillTime = std::chrono::years(10'000);
  if (amount <= ScaledTokens()) return {};
  const __int128 refill_per_microsecond = static_cast<__int128>(tokens.count()) * rate.count();
  if (refill_per_microsecond <= 0) return kForever;
  const __int128 duration = (amount.count() + refill_per_microsecond - 1) / refill_per_microsecond;
  return duration > kMaxRefillTime.count() ? kMaxRefillTime
                                           : Duration(static_cast<std::int64_t>(duration));
}

double Limit::get_rate_per_second() const {
  return kind == Kind::kConcurrency ? 0 : tokens.to_double() / to_seconds(period);
}

ScaledTokens rescale_ceil(ScaledTokens amount, const Limit& from, const Limit& to) {
  if (from.get_scale() == to.get_scale()) return amount;
  const Tokens integer_part = from.floor_tokens(amount);
  const ScaledTokens fraction = amount - from.to_scaled(integer_part);
  return to.to_scaled(integer_part) +
         (fraction * to.get_scale() + ScaledTokens(from.get_scale() - 1)) / from.get_scale();
}

Window compute_window(const Limit& limit, WallTime time) {
  const absl::TimeZone::CivilInfo civil = limit.time_zone.At(to_absl(time));
  if (limit.monthly) {
    const absl::CivilMonth month(civil.cs);
    return {to_earliest_wall_time(month, limit.time_zone),
            to_earliest_wall_time(month + 1, limit.time_zone)};
  }
  const Duration local = time.time_since_epoch() + std::chrono::seconds(civil.offset);
  const bool weeks = limit.period % std::chrono::weeks(1) == 0s;
  const Duration first_monday = std::chrono::days(4);
  const Duration elapsed = floor_mod(local - (weeks ? first_monday : 0s), limit.period);
  // Across a UTC offset change, short windows keep their length and long ones their local times.
  if (limit.period <= 1h) return {time - elapsed, time - elapsed + limit.period};
  Duration begin = local - elapsed;
  while (to_earliest_wall_time(begin + limit.period, limit.time_zone) <= time)
    begin += limit.period;
  return {to_earliest_wall_time(begin, limit.time_zone),
          to_earliest_wall_time(begin + limit.period, limit.time_zone)};
}

}  // namespace allot
