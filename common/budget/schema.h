#pragma once

#include "common/budget/field.h"

// Validation of budget fields and their combinations. All functions throw InvalidInput.
namespace allot::document {

// Indexed by enumerator value.
inline constexpr std::array<std::string_view, 5> kKindNames{
    "token_bucket", "fixed_window", "sliding_window", "sliding_log", "concurrency"};
inline constexpr std::array<std::string_view, 3> kEnforcementNames{"leased", "exact", "local"};
inline constexpr std::array<std::string_view, 3> kOutagePolicyNames{"share", "deny", "allow"};
inline constexpr std::array<std::string_view, 3> kOverrideSourceNames{"unknown", "api", "file"};

inline constexpr std::string_view kKeyFromClientIp = "client_ip";
inline constexpr std::string_view kKeyFromHeader = "header:";

// `extra_key` is an additional allowed field, which the caller reads.
Budget read_budget(std::string_view name, const Field& field, std::string_view extra_key = {});
LimitSpec read_override(const Budget& budget, const Field& field);
Period read_period(const Field& field);

}  // namespace allot::document
