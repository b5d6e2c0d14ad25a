#pragma once

#include <expected>

#include "agent/frontend/shared/field_constraint.h"
#include "agent/include/allot/limiter.h"
#include "agent/runtime/ticket_signer.h"

// Conversions between the types of limiter.h and the core's.
namespace allot::agent::library {

using CheckItemList = std::inplace_vector<CheckItem, kMaxCheckItems>;
using ActualCostList = std::inplace_vector<ActualCost, kMaxCheckItems>;

// Each returns an error if an argument is invalid. The Check is a view of `items`.
std::expected<Check, CallStatus> read_check(std::span<const Spend> spends,
                                            const CheckOptions& options, CheckItemList& items);
std::expected<CheckItem, CallStatus> read_charge(const Spend& spend, std::string_view id);
std::expected<ActualCostList, CallStatus> read_costs(std::span<const BudgetCost> budget_costs);

CallStatus to_call_status(CheckError error, std::string_view budget = {});
// `result` must be default-constructed.
void write_result(const Decision& decision, const runtime::TicketSigner& signer,
                  CheckResult& result);

}  // namespace allot::agent::library
