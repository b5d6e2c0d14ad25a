#include "agent/frontend/shared/decision_format.h"

#include <array>
#include <format>

namespace allot::agent::runtime {

std::string_view get_reason_name(DenyReason reason) {
  static constexpr std::array<std::string_view, 5> kNames{"", "exhausted", "too_large", "outage",
                                                          "overloaded"};
  return kNames[static_cast<std::size_t>(reason)];
}

std::string format_check_error(CheckError error, std::string_view budget) {
  switch (error) {
    case CheckError::kNone:
      break;
    case CheckError::kNotReady:
      return "this agent is stopping, or has not yet connected to a coordinator";
    case CheckError::kUnknownBudget:
      return std::format("there is no budget '{}'", budget);
    case CheckError::kUnknownTier:
      return std::format("'tier' is not one of the tiers of budget '{}'", budget);
    case CheckError::kMissingKey:
      return std::format("'key' is required, because budget '{}' is per key", budget);
    case CheckError::kUnknownTicket:
      return "'ticket' has expired, or was not issued by this agent process";
    case CheckError::kWrongKind:
      return std::format("budget '{}' is a concurrency budget, which cannot be charged", budget);
    case CheckError::kMissingCost:
      return "'cost' is required, or 'costs' if the ticket is for several budgets";
    case CheckError::kNotOnTicket:
      return "'costs' names a budget that is not on the ticket";
    case CheckError::kOverloaded:
      return "this agent is overloaded, or the budget has reached its max_keys";
  }
  return {};
}

}  // namespace allot::agent::runtime
