#include "common/budget/budget.h"

namespace allot {
namespace {

std::optional<const LimitSpec&> find_limit_spec(const Budget& budget, const Overrides& overrides,
                                                std::string_view key, std::string_view tier) {
  if (budget.per_key) {
    const auto found = overrides.find(absl::string_view(key.data(), key.size()));
    if (found != overrides.end()) return found->second;
  }
  const auto found = budget.tiers.find(tier);
  if (found == budget.tiers.end()) return std::nullopt;
  return found->second;
}

}  // namespace

Limit resolve_limit(const Budget& budget, const Overrides& overrides, std::string_view key,
                    std::string_view tier) {
  const auto spec = find_limit_spec(budget, overrides, key, tier);
  const Period& period = spec && spec->period ? *spec->period : budget.period;
  Limit limit{.kind = budget.kind,
              .monthly = period.monthly && budget.kind == Kind::kFixedWindow,
              .tokens = budget.limit,
              .capacity = budget.burst,
              .period = period.length,
              .time_zone = budget.time_zone};
  // An unlimited key's state keeps refilling at the budget's rate, in case it is limited again.
  limit.unlimited = spec && spec->unlimited;
  if (spec && !limit.unlimited) {
    limit.tokens = spec->limit;
    limit.capacity = spec->burst.value_or(limit.tokens);
  }
  if (budget.kind != Kind::kTokenBucket) limit.capacity = limit.tokens;
  return limit;
}

std::optional<TierId> TierNames::find(std::string_view name) const {
  const auto found = std::ranges::find(names_, name);
  if (found == names_.end()) return std::nullopt;
  return static_cast<TierId>(found - names_.begin());
}

TierId TierNames::intern_name(std::string_view name) {
  if (const auto found = find(name)) return *found;
  names_.emplace_back(name);
  return static_cast<TierId>(names_.size() - 1);
}

}  // namespace allot
