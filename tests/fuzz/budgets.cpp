#include "common/budget/budgets_file.h"
#include "tests/fuzz/fuzz_target.h"

namespace allot::fuzz {
namespace {

template <class Read>
auto try_parse(Read read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const InvalidInput& error) {
    const std::string_view message = error.what();
    require_true(is_utf8(message) && !message.contains('\n'), "an error is one line of UTF-8");
    return std::nullopt;
  }
}

void require_round_trip(const Budget& budget) {
  require_true(parse_budget_json(budget.name, to_json(budget)) == budget,
               "a budget reads back the same");
}

void require_round_trip(const LimitSpec& limit_spec) {
  require_true(parse_limit_spec_json(to_json(limit_spec)) == limit_spec,
               "an override reads back the same");
  LimitSpec stored = limit_spec;
  stored.source = OverrideSource::kFile;
  require_true(parse_stored_limit_spec_json(to_stored_json(stored)) == stored,
               "a stored override keeps its source");
}

bool fuzz_budget_json(std::string_view input) {
  const auto budget = try_parse([&] { return parse_budget_json("b", input); });
  const auto limit_spec = try_parse([&] { return parse_limit_spec_json(input); });
  if (budget) require_round_trip(*budget);
  if (limit_spec) require_round_trip(*limit_spec);
  return budget || limit_spec;
}

SeedCorpus make_budget_json_seeds() {
  SeedCorpus seeds{R"({"unlimited":true})", "\xEF\xBB\xBF{\"limit\": 1.5e3, \"burst\": 0.0}\r\n"};
  for (BudgetDefinition& definition : parse_budgets_file(kSampleBudgets, "seed")) {
    definition.budget.name = "b";
    seeds.push_back(to_json(definition.budget));
  }
  return seeds;
}

bool fuzz_period(std::string_view input) {
  const auto budget = try_parse([&] {
    return parse_budget_json(
        "b", R"({"kind":"fixed_window","limit":1,"per":")" + std::string(input) + "\"}");
  });
  if (!budget) return false;
  const Duration length = budget->period.length;
  require_true(length >= std::chrono::milliseconds(1) && length <= std::chrono::days(366),
               "a period is 1 ms to 366 d");
  require_round_trip(*budget);
  return true;
}

SeedCorpus make_period_seeds() {
  return {"500ms", "2.5s", "5m", "1h", "366d", "sec", "week", "month"};
}

bool fuzz_budgets_file(std::string_view input) {
  const auto definitions = try_parse([&] { return parse_budgets_file(input, "file"); });
  if (!definitions) return false;
  for (const auto& [budget, overrides] : *definitions) {
    require_round_trip(budget);
    for (const auto& [key, limit_spec] : overrides) require_round_trip(limit_spec);
  }
  return true;
}

SeedCorpus make_budgets_file_seeds() {
  return {std::string(kSampleBudgets),
          "\xEF\xBB\xBF---\r\nbudgets:\r\n  a: &a {limit: 5}\r\n  b: {<<: *a, per: '1h'} # c\r\n",
          R"({"budgets": {"a": {"limit": 1, /* c */ "per_key": true,
              "overrides": {"k": {"limit": 2}}}}})"};
}

}  // namespace

const FuzzTarget kBudgetJsonTarget{"budget_json", fuzz_budget_json, make_budget_json_seeds};
const FuzzTarget kPeriodTarget{"period", fuzz_period, make_period_seeds};
const FuzzTarget kBudgetsFileTarget{"budgets_file", fuzz_budgets_file, make_budgets_file_seeds};

}  // namespace allot::fuzz
