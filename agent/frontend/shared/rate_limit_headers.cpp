#include "agent/frontend/shared/rate_limit_headers.h"

#include <numeric>

#include "agent/frontend/shared/decision_format.h"

namespace allot::agent::api {
namespace {

using runtime::ceil_seconds;

// The largest integer that a structured header may hold is one less than kMaxTokens.
std::int64_t clamp_header_integer(__int128 count) {
  return static_cast<std::int64_t>(std::min<__int128>(count, kMaxTokens.count() - 1));
}

Duration get_period(const ItemDecision& item) {
  if (!item.month_zone) return item.period;
  return get_month_length(*item.month_zone,
                          std::chrono::floor<Duration>(std::chrono::system_clock::now()));
}

struct QuotaPolicy {
  __int128 quota = 0;
  std::int64_t window_seconds = 0;
};

// The header takes only integers, so this is the same rate over the shortest window, of at least
// `period`, for which both numbers are integers: 10 per 100 ms is 100 per second.
QuotaPolicy to_policy(Tokens limit, Duration period) {
  constexpr Duration kSecond = std::chrono::seconds(1);
  if (period % kSecond == Duration()) return {limit.count(), period / kSecond};
  const __int128 scaled_limit = __int128{limit.count()} * kSecond.count();
  const auto remainder = static_cast<std::int64_t>(scaled_limit % period.count());
  const std::int64_t step_seconds = period.count() / std::gcd(period.count(), remainder);
  const std::int64_t window_seconds =
      (ceil_seconds(period) + step_seconds - 1) / step_seconds * step_seconds;
  return {scaled_limit * window_seconds / period.count(), window_seconds};
}

}  // namespace

// The last month is cached, because a time zone lookup costs more than a check.
Duration get_month_length(absl::TimeZone zone, WallTime time) {
  thread_local absl::TimeZone cached_zone;
  thread_local Window month;
  if (zone != cached_zone || time < month.begin || time >= month.end) {
    cached_zone = zone;
    month = compute_window({.kind = Kind::kFixedWindow, .monthly = true, .time_zone = zone}, time);
  }
  return month.end - month.begin;
}

std::int64_t get_retry_seconds(const ItemDecision& item) {
  return ceil_seconds(item.retry_after == kForever ? get_period(item) : item.retry_after);
}

std::optional<std::int64_t> get_reset_seconds(const ItemDecision& item) {
  if (item.denies_check()) return get_retry_seconds(item);
  if (item.time_until_full == kForever) return std::nullopt;
  return std::chrono::ceil<std::chrono::seconds>(item.time_until_full).count();
}

// Budget names need no escaping.
void RateLimitHeaders::add_item(const ItemDecision& item) {
  const auto begin_item = [&](HeaderValue& items) -> HeaderValue& {
    return items << (items.get_view().empty() ? "\"" : ", \"") << item.budget;
  };
  const auto [quota, window_seconds] = to_policy(item.limit, get_period(item));
  begin_item(policy_) << "\";q=" << clamp_header_integer(quota) << ";w=" << window_seconds;
  if (!item.has_counts) return;
  begin_item(state_) << "\";r=" << clamp_header_integer(item.remaining.count());
  if (const auto seconds = get_reset_seconds(item)) state_ << ";t=" << *seconds;
}

}  // namespace allot::agent::api
