#include "agent/frontend/library/requests.h"

#include <format>

#include "agent/frontend/shared/decision_format.h"

namespace allot::agent::library {
namespace {

namespace bounds = runtime::bounds;
using Code = CallStatus::Code;

static_assert(CheckOptions().hold == kDefaultTicketTtl);
static_assert(static_cast<int>(CheckResult::Reason::kOverloaded) ==
              static_cast<int>(DenyReason::kOverloaded));

[[gnu::cold]] std::unexpected<CallStatus> reject(std::string_view message) {
  return std::unexpected(CallStatus{Code::kInvalid, std::string(message)});
}

[[gnu::cold]] std::unexpected<CallStatus> reject(const runtime::FieldConstraint& constraint) {
  return reject(constraint.format_error());
}

CheckItem to_check_item(const Spend& spend) {
  return {spend.budget, spend.key, spend.tier, Tokens(spend.cost), Tokens(spend.keep)};
}

Code to_status_code(CheckError error) {
  if (error == CheckError::kNotReady || error == CheckError::kOverloaded) return Code::kUnavailable;
  if (error == CheckError::kUnknownBudget || error == CheckError::kUnknownTicket)
    return Code::kNotFound;
  return Code::kInvalid;
}

}  // namespace

std::expected<Check, CallStatus> read_check(std::span<const Spend> spends,
                                            const CheckOptions& options, CheckItemList& items) {
  if (spends.empty() || spends.size() > kMaxCheckItems)
    return reject(std::format("a check takes 1 to {} budgets", kMaxCheckItems));
  if (!bounds::kWaitMs.contains(options.wait.count())) return reject(bounds::kWaitMs);
  if (!bounds::kHoldMs.contains(options.hold.count())) return reject(bounds::kHoldMs);
  for (const Spend& spend : spends) {
    const CheckItem& item = items.emplace_back(to_check_item(spend));
    if (const auto* constraint = runtime::find_violated_constraint(item))
      return reject(*constraint);
  }
  const Check check{items, options.peek, options.reserve, options.wait, options.hold};
  const std::string_view conflict = runtime::find_option_conflict(check);
  if (!conflict.empty()) return reject(conflict);
  return check;
}

std::expected<CheckItem, CallStatus> read_charge(const Spend& spend, std::string_view id) {
  if (spend.keep != 0) return reject("a charge cannot be denied, so it takes no 'keep'");
  if (!id.empty() && !bounds::kId.contains(std::ssize(id))) return reject(bounds::kId);
  const CheckItem item = to_check_item(spend);
  if (const auto* constraint = runtime::find_violated_constraint(item)) return reject(*constraint);
  return item;
}

std::expected<ActualCostList, CallStatus> read_costs(std::span<const BudgetCost> budget_costs) {
  if (budget_costs.size() > kMaxCheckItems)
    return reject(std::format("'costs' may hold at most {}", kMaxCheckItems));
  ActualCostList costs;
  for (const auto& [budget, cost] : budget_costs) {
    if (!bounds::kActualCost.contains(cost)) return reject(bounds::kActualCost);
    if (budget.empty() && budget_costs.size() > 1) return reject(bounds::kBudget);
    if (std::ranges::contains(costs, budget, &ActualCost::budget))
      return reject("'costs' names a budget more than once");
    costs.push_back({budget, Tokens(cost)});
  }
  return costs;
}

CallStatus to_call_status(CheckError error, std::string_view budget) {
  if (error == CheckError::kNone) return {};
  return {to_status_code(error), runtime::format_check_error(error, budget)};
}

void write_result(const Decision& decision, const runtime::TicketSigner& signer,
                  CheckResult& result) {
  if (decision.error != CheckError::kNone) {
    result.status = to_call_status(decision.error, decision.failed_budget_name);
    return;
  }
  const ItemDecision& item = decision.items[decision.primary_item_index];
  result.allowed = decision.allowed;
  result.degraded = decision.degraded;
  result.shadow_denied = decision.shadow_denied;
  result.index = decision.primary_item_index;
  result.limit = item.limit.count();
  result.remaining = item.remaining.count();
  if (decision.ticket) result.ticket = signer.sign_ticket(*decision.ticket).get_view();
  if (decision.allowed) return;
  result.reason = static_cast<CheckResult::Reason>(item.reason);
  if (item.retry_after != kForever) {
    result.retry_after.emplace(runtime::ceil_milliseconds(item.retry_after));
  }
}

}  // namespace allot::agent::library
