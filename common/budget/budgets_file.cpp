#include "common/budget/budgets_file.h"

#include <format>
#include <ranges>

#include "common/budget/schema.h"
#include "common/process/text_file.h"

namespace allot {
namespace {

using document::Field;

BudgetDefinition read_definition(const Field& field) {
  BudgetDefinition definition{.budget = read_budget(field.get_key(), field, "overrides")};
  const auto overrides = field.find("overrides");
  if (!overrides) return definition;
  for (const Field& member : overrides->read_members(kMaxOverrides)) {
    member.with_error_path([&] { validate_key(member.get_key()); });
    definition.overrides.emplace(member.get_key(), read_override(definition.budget, member));
  }
  return definition;
}

std::vector<BudgetDefinition> read_definitions(const Field& root) {
  root.validate_keys({"budgets"});
  const Field budgets = root.require("budgets");
  if (budgets.is_null())
    budgets.fail("is null, so the file may be truncated; for no budgets, write `budgets: {}`");
  return budgets.read_members(kMaxBudgets) | std::views::transform(read_definition) |
         std::ranges::to<std::vector>();
}

}  // namespace

std::vector<BudgetDefinition> parse_budgets_file(std::string_view text,
                                                 std::string_view file_name) {
  try {
    // YAML is nearly a superset of JSON, but lacks the surrogate pairs that JSON writers emit.
    const document::Node root = document::is_json(text)
                                    ? parse_json(text, document::CommentPolicy::kSkip)
                                    : document::parse_yaml(text);
    return read_definitions(Field(root, document::Quoting::kAnyScalar));
  } catch (const InvalidInput& error) {
    const int line = std::max(1, error.get_line());
    throw InvalidInput(std::format("{}:{}: {}", file_name, line, error.what()), line);
  }
}

std::vector<BudgetDefinition> read_budgets_file(const std::string& path) {
  return parse_budgets_file(read_text_file(path, kMaxBudgetsFileBytes), path);
}

}  // namespace allot
