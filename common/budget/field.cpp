#include "common/budget/field.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <format>

#include "common/base/strings.h"
#include "common/process/log.h"

namespace allot::document {
namespace {

constexpr std::size_t kMaxDecimalDigits = 18;
constexpr std::int64_t kMaxScaledValue = 1'000'000'000'000'000'000;

using Type = Node::Type;

std::string describe_node(const Node& node) {
  if (node.type == Type::kMap) return "an object";
  if (node.type == Type::kList) return "a list";
  if (node.type == Type::kNull) return "null";
  if (node.type != Type::kString && has_only_characters(node.text, ".,+-")) return node.text;
  return (node.type == Type::kString ? "the string " : "") + quote_untrusted(node.text);
}

// In many locales, 10.000 is ten thousand.
bool has_dot_thousands_separator(std::string_view text) {
  constexpr std::string_view kGroup = ".000";
  if (!text.ends_with(kGroup) || text.starts_with('0')) return false;
  text.remove_suffix(kGroup.size());
  return !text.empty() && text.size() <= 3 && std::ranges::all_of(text, absl::ascii_isdigit);
}

}  // namespace

// Avoids double, which would round 1000000000000000.01 to an integer.
std::optional<std::int64_t> scale_decimal(std::string_view text, std::int64_t unit) {
  if (text.starts_with('+')) text.remove_prefix(1);
  const std::size_t exponent_offset = text.find_first_of("eE");
  int exponent = 0;
  if (exponent_offset != std::string_view::npos &&
      !absl::SimpleAtoi(std::string(text.substr(exponent_offset + 1)), &exponent)) {
    return std::nullopt;
  }
  // The value is digits x 10^scale. `digits` is stripped of leading and trailing zeros.
  std::string digits(text.substr(0, exponent_offset));
  std::int64_t scale = exponent;
  if (const std::size_t point = digits.find('.'); point != std::string::npos) {
    digits.erase(point, 1);
    scale -= static_cast<std::int64_t>(digits.size() - point);
  }
  if (digits.empty() || !std::ranges::all_of(digits, absl::ascii_isdigit)) return std::nullopt;
  digits.erase(0, digits.find_first_not_of('0'));
  for (; digits.ends_with('0'); digits.pop_back()) ++scale;
  if (digits.size() > kMaxDecimalDigits) return std::nullopt;
  if (digits.empty()) return 0;
  __int128 value = static_cast<__int128>(std::stoll(digits)) * unit;
  for (; scale > 0 && value <= kMaxScaledValue; --scale) value *= 10;
  for (; scale < 0 && value % 10 == 0; ++scale) value /= 10;
  if (scale != 0 || value > kMaxScaledValue) return std::nullopt;
  return static_cast<std::int64_t>(value);
}

bool has_only_characters(std::string_view text, std::string_view punctuation) {
  return !text.empty() && text.size() <= kMaxNameBytes && std::ranges::all_of(text, [&](char c) {
    return absl::ascii_isalnum(c) || punctuation.contains(c);
  });
}

void Field::fail(std::string_view message) const {
  throw InvalidInput(std::format("{}{}{}", get_path(), parent_ != nullptr ? ": " : "", message),
                     node_->line);
}

void Field::fail_expecting(std::string_view expected) const {
  fail(std::format("{}must be {}, not {}", parent_ != nullptr ? "" : "the document ", expected,
                   describe_node(*node_)));
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than kMaxDepth.
std::string Field::get_path() const {
  if (parent_ == nullptr) return "";
  const std::string parent_path = parent_->get_path();
  if (parent_->node_->type == Type::kList) {
    return std::format("{}[{}]", parent_path, node_ - parent_->node_->children.data());
  }
  return parent_path + (parent_path.empty() ? "" : ".") +
         (has_only_characters(get_key(), "_-") ? get_key() : quote_untrusted(get_key()));
}

bool Field::is_readable_as(Type type) const {
  return node_->type == type || node_->type == Type::kPlain ||
         (node_->type == Type::kString && quoting_ == Quoting::kAnyScalar);
}

bool Field::read_bool() const {
  const std::string text = is_readable_as(Type::kBoolean) ? absl::AsciiStrToLower(node_->text) : "";
  if (text == "true" || text == "yes" || text == "on") return true;
  if (text == "false" || text == "no" || text == "off") return false;
  fail_expecting("true or false");
}

std::int64_t Field::read_integer(std::int64_t min, std::int64_t max) const {
  std::string digits = is_readable_as(Type::kNumber) ? node_->text : "";
  absl::StripAsciiWhitespace(&digits);
  if (node_->type == Type::kString && has_dot_thousands_separator(digits)) {
    fail(std::format("{0} is ambiguous; write {1} or {1}000", digits,
                     digits.substr(0, digits.find('.'))));
  }
  std::erase(digits, '_');  // YAML writes 1_000_000.
  const auto value = scale_decimal(digits, 1);
  if (!value || *value < min || *value > max) {
    fail_expecting(std::format("an integer from {} to {}", min, max));
  }
  return *value;
}

double Field::read_double(double min, double max) const {
  double value = 0;
  const bool number = is_readable_as(Type::kNumber) && absl::SimpleAtod(node_->text, &value);
  const bool in_range = value >= min && value <= max;  // False for NaN.
  if (!number || !in_range) {
    fail_expecting(std::format("a number from {} to {}", min, max));
  }
  return value;
}

const std::string& Field::read_string(std::size_t max_bytes) const {
  if (!is_readable_as(Type::kString)) fail_expecting("a string");
  if (node_->text.empty() || node_->text.size() > max_bytes) {
    fail(std::format("must be 1 to {} bytes long", max_bytes));
  }
  return node_->text;
}

std::size_t Field::read_enum(std::span<const std::string_view> names) const {
  const auto found = std::ranges::find(names, absl::AsciiStrToLower(node_->text));
  if (found == names.end()) fail_expecting(std::format("one of {}", join_strings(names, ", ")));
  return found - names.begin();
}

std::vector<Field> Field::read_members(std::size_t max) const {
  if (node_->type != Type::kMap && !is_null()) fail_expecting("an object");
  return get_children(max);
}

std::vector<Field> Field::read_items(std::size_t max) const {
  if (node_->type != Type::kList && !is_null()) fail_expecting("a list");
  return get_children(max);
}

std::vector<Field> Field::get_children(std::size_t max) const {
  if (node_->children.size() > max) fail(std::format("may have at most {} entries", max));
  std::vector<Field> fields;
  fields.reserve(node_->children.size());
  for (const Node& child : node_->children) fields.emplace_back(child, this);
  return fields;
}

void Field::validate_keys(std::initializer_list<std::string_view> keys,
                          std::string_view extra_key) const {
  if (node_->type != Type::kMap) fail_expecting(std::format("an object with `{}`", *keys.begin()));
  for (const Node& child : node_->children) {
    if (!extra_key.empty() && child.key == extra_key) continue;
    if (std::ranges::contains(keys, child.key)) continue;
    Field(child, this)
        .fail(std::format("unknown field; expected {}{}{}", join_strings(keys, ", "),
                          extra_key.empty() ? "" : ", ", extra_key));
  }
}

std::optional<Field> Field::find(std::string_view key) const {
  const auto found = std::ranges::find(node_->children, key, &Node::key);
  if (found == node_->children.end()) return std::nullopt;
  return Field(*found, this);
}

Field Field::require(std::string_view key) const {
  const auto field = find(key);
  if (!field) fail(std::format("{} is required", key));
  return *field;
}

}  // namespace allot::document
