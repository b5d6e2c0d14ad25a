#pragma once

#include <charconv>
#include <format>

#include "agent/core/check.h"
#include "common/budget/budget.h"
#include "common/budget/field.h"
#include "common/wire/protocol_constants.h"

// Request validation that all frontends share.
namespace allot::agent::runtime {

// The maximum size of a request, excluding an HTTP head.
inline constexpr std::size_t kMaxRequestBytes = std::size_t{128} << 10;

// The valid range of an integer field, or of a string field's length.
struct FieldConstraint {
  std::string_view name;
  bool is_string = false;
  std::int64_t min = 0;
  std::int64_t max = 0;

  [[nodiscard]] constexpr bool contains(std::int64_t number) const {
    return number >= min && number <= max;
  }
  [[nodiscard]] std::string format_requirement() const {
    return is_string ? std::format("must be a string of 1 to {} bytes", max)
                     : std::format("must be an integer from {} to {}", min, max);
  }
  [[nodiscard]] std::string format_error() const {
    return std::format("'{}' {}", name, format_requirement());
  }
};

namespace bounds {

inline constexpr std::chrono::milliseconds kOneMs(1);

inline constexpr FieldConstraint kBudget{"budget", true, 1, kMaxNameBytes};
inline constexpr FieldConstraint kKey{"key", true, 0, kMaxKeyBytes};
inline constexpr FieldConstraint kTier{"tier", true, 0, kMaxNameBytes};
inline constexpr FieldConstraint kCost{"cost", false, 1, kMaxTokens.count()};
inline constexpr FieldConstraint kKeep{"keep", false, 0, kMaxTokens.count()};
inline constexpr FieldConstraint kHoldMs{"hold_ms", false, 1, kMaxTicketTtl / kOneMs};
inline constexpr FieldConstraint kWaitMs{"wait_ms", false, 0, kMaxWait / kOneMs};
inline constexpr FieldConstraint kTicket{"ticket", true, 1, kMaxRequestBytes};
inline constexpr FieldConstraint kActualCost{"cost", false, 0, kMaxTokens.count()};
inline constexpr FieldConstraint kId{"id", true, 1, 256};

}  // namespace bounds

// Accepts 5, 5.0 and 5e0. from_chars comes first, because it avoids the copy that the others need.
inline std::optional<std::int64_t> parse_integer(std::string_view text) {
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? number : document::scale_decimal(text, 1);
}

// Returns the first constraint that `item` violates, or null.
inline const FieldConstraint* find_violated_constraint(const CheckItem& item) {
  if (!bounds::kBudget.contains(std::ssize(item.budget))) return &bounds::kBudget;
  if (!bounds::kKey.contains(std::ssize(item.key))) return &bounds::kKey;
  if (!bounds::kTier.contains(std::ssize(item.tier))) return &bounds::kTier;
  if (!bounds::kCost.contains(item.cost.count())) return &bounds::kCost;
  return bounds::kKeep.contains(item.min_remaining.count()) ? nullptr : &bounds::kKeep;
}

// Returns an error message if `check` has conflicting options, or else an empty string.
inline std::string_view find_option_conflict(const Check& check) {
  if (check.peek && check.reserve)
    return "'peek' spends nothing, so it cannot be combined with 'reserve'";
  if (check.peek && check.max_wait > Duration()) {
    return "'peek' responds immediately, so it cannot be combined with 'wait_ms'";
  }
  return {};
}

}  // namespace allot::agent::runtime
