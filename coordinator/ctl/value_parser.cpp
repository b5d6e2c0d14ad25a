#include "coordinator/ctl/value_parser.h"

#include <absl/strings/ascii.h>

#include <format>
#include <map>

#include "common/budget/schema.h"
#include "coordinator/ctl/terminal.h"

namespace allot::ctl {
namespace {

std::string trim_whitespace(std::string_view text) {
  return std::string(absl::StripAsciiWhitespace(std::string(text)));
}

// Removes a suffix such as k from `text`, and returns its multiplier, or 1.
std::int64_t take_multiplier(std::string& text) {
  // No m, which could also mean minutes.
  static const std::map<char, std::int64_t> suffixes{
      {'k', 1'000}, {'K', 1'000}, {'M', 1'000'000}, {'G', 1'000'000'000}, {'B', 1'000'000'000}};
  const auto found = text.empty() ? suffixes.end() : suffixes.find(text.back());
  if (found == suffixes.end()) return 1;
  text.pop_back();
  return found->second;
}

std::optional<std::int64_t> try_parse_count(const std::string& text) {
  std::string digits = text;
  const std::int64_t unit = take_multiplier(digits);
  const bool has_commas = std::erase(digits, ',') > 0;
  const auto count = document::scale_decimal(digits, unit);
  // In many locales, 1,5 means 1.5 and 1.000 means 1000, so both are rejected.
  if (has_commas && count && format_thousands(*count) != text) return std::nullopt;
  if (unit == 1 && text.ends_with(".000")) return std::nullopt;
  return count;
}

}  // namespace

std::int64_t parse_count(std::string_view argument_name, std::string_view text) {
  const auto count = try_parse_count(trim_whitespace(text));
  if (count && Tokens(*count) <= kMaxTokens) return *count;
  throw std::invalid_argument(
      std::format("{} must be an integer up to 10^15, such as 1000, 2.5k or 2M, not {}",
                  argument_name, quote_text(text)));
}

Rate parse_rate(std::string_view text) {
  const std::size_t slash = text.find('/');
  Rate rate{parse_count("the limit of a rate like 1000/s", text.substr(0, slash))};
  if (slash != std::string_view::npos) rate.period = trim_whitespace(text.substr(slash + 1));
  // Matches the spelling of the default, or a file that omits `per` would show a diff.
  if (rate.period == "s") rate.period = "1s";
  return rate;
}

std::chrono::milliseconds parse_duration(std::string_view argument_name, const std::string& text) {
  if (text == "0" || text == "0s" || text == "0ms") return {};
  const document::Node node{.type = document::Node::Type::kString, .text = text};
  try {
    return std::chrono::ceil<std::chrono::milliseconds>(read_period(document::Field(node)).length);
  } catch (const InvalidInput&) {
    throw std::invalid_argument(std::format("{} must be a duration such as 500ms or 30s, not {}",
                                            argument_name, quote_text(text)));
  }
}

}  // namespace allot::ctl
