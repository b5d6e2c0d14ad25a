#pragma once

#include <optional>

#include "agent/core/check.h"
#include "agent/frontend/shared/fixed_string.h"
#include "common/budget/budget.h"
#include "common/meter/limit.h"

// The rate limit headers that a proxy forwards to its client.
namespace allot::agent::api {

// Returns the length of the calendar month in `zone` that contains `time`.
Duration get_month_length(absl::TimeZone zone, WallTime time);

// Returns Retry-After for a denial. Proxies detect a denial by that header, so if no retry can
// succeed it is one period.
std::int64_t get_retry_seconds(const ItemDecision& item);
// Returns the retry delay of a denial, or else the time until the bucket is full, if finite.
std::optional<std::int64_t> get_reset_seconds(const ItemDecision& item);

// Clients throttle by the smallest count that they see, so a reply omits shadow budgets unless it
// has no enforced one. `primary` is the reply's first item by has_reply_priority().
inline bool is_reported(const ItemDecision& item, const ItemDecision& primary) {
  return !item.shadow || primary.shadow;
}

// Builds the values of RateLimit-Policy and RateLimit, for up to kMaxCheckItems items.
class RateLimitHeaders {
 public:
  void add_item(const ItemDecision& item);

  [[nodiscard]] std::string_view get_policy() const { return policy_.get_view(); }
  [[nodiscard]] std::string_view get_state() const { return state_.get_view(); }

 private:
  using HeaderValue = FixedString<kMaxCheckItems*(kMaxNameBytes + 64)>;

  HeaderValue policy_;
  HeaderValue state_;
};

}  // namespace allot::agent::api
