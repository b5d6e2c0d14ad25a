#pragma once

#include <vector>

#include "common/budget/serialization.h"

namespace allot {

inline constexpr std::size_t kMaxBudgetsFileBytes = std::size_t{64} << 20;

struct BudgetDefinition {
  Budget budget;
  Overrides overrides;
  bool operator==(const BudgetDefinition&) const = default;
};

// Parses YAML or JSON. Throws InvalidInput, formatted as "FILE:LINE: field: error",
// or std::runtime_error if the file cannot be read.
std::vector<BudgetDefinition> read_budgets_file(const std::string& path);
std::vector<BudgetDefinition> parse_budgets_file(std::string_view text, std::string_view file_name);

}  // namespace allot
