#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "common/budget/budget.h"

// Budget serialization. HTTP bodies, the store, the link and budgets files share one validator.
namespace allot {

// what() names the invalid field and the error, in valid UTF-8 on one line.
class InvalidInput : public std::runtime_error {
 public:
  explicit InvalidInput(const std::string& what, int line = 0) : runtime_error(what), line_(line) {}
  // 1-based; 0 if the error has no location.
  [[nodiscard]] int get_line() const { return line_; }

 private:
  int line_;
};

// These throw InvalidInput.
void validate_name(std::string_view name);
void validate_key(std::string_view key);
absl::TimeZone load_time_zone(const std::string& name);
// The JSON may repeat `name`.
Budget parse_budget_json(std::string_view name, std::string_view json);
// Parses a new override, which must be valid for `budget`.
LimitSpec parse_override_json(const Budget& budget, std::string_view json);
// Parses a previously accepted override, whose budget may since have changed kind.
LimitSpec parse_limit_spec_json(std::string_view json);

// Includes the name and every field that applies to the budget's kind.
std::string to_json(const Budget& budget);
// Omits `source`.
std::string to_json(const LimitSpec& spec);

// Include `source`, which no request or budgets file may set.
std::string to_stored_json(const LimitSpec& spec);
LimitSpec parse_stored_limit_spec_json(std::string_view json);

bool is_utf8(std::string_view bytes);

}  // namespace allot
