#include "coordinator/ctl/terminal.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_replace.h>
#include <absl/time/time.h>
#include <fmt/format.h>
#include <boost/locale/utf.hpp>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <format>
#include <print>
#include <system_error>

#include "common/budget/serialization.h"
#include "common/http/request.h"

namespace allot::ctl {
namespace {

using Utf8 = boost::locale::utf::utf_traits<char>;

// Matches control characters, and those that hide text or change its direction.
bool is_unsafe_code_point(std::uint32_t code_point) {
  static constexpr auto kRanges =
      std::to_array<std::pair<std::uint32_t, std::uint32_t>>({{0, 0x1f},
                                                              {0x7f, 0xa0},
                                                              {0x61c, 0x61c},
                                                              {0x200b, 0x200f},
                                                              {0x2028, 0x202e},
                                                              {0x2060, 0x206f},
                                                              {0xfeff, 0xfeff},
                                                              {0xfffe, 0xffff}});
  return std::ranges::any_of(
      kRanges, [&](auto range) { return code_point >= range.first && code_point <= range.second; });
}

std::size_t count_code_points(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return Utf8::is_lead(c); });
}

// Formats `per`, which may be a bare unit, as a duration: 15m, 1h, one day.
std::string format_period_length(const std::string& per) {
  if (std::isalpha(per.front()) == 0) return per;
  return (per.size() <= 2 ? "1" : "one ") + per;
}

std::string format_max_allowed(const Json& budget) {
  const std::string kind = budget.at("kind");
  const std::int64_t limit = budget.at("limit");
  if (kind == "concurrency")
    return std::format("At most {} are held at once", format_thousands(limit));
  const std::string period = format_period_length(budget.at("per"));
  if (kind == "token_bucket") {
    const std::int64_t burst = budget.at("burst");
    return std::format("At most {} pass in {} (a burst of {} and a refill of {})",
                       format_thousands(burst + limit), period, format_thousands(burst),
                       format_thousands(limit));
  }
  if (kind == "sliding_log")
    return std::format("At most {} pass in {}", format_thousands(limit), period);
  return std::format("At most {} pass in each window, and so up to {} in {} that spans two",
                     format_thousands(limit), format_thousands(2 * limit), period);
}

}  // namespace

std::string escape_for_terminal(std::string_view text) {
  if (!is_utf8(text)) return absl::CHexEscape(std::string(text));
  std::string escaped;
  for (const char *position = text.data(), *end = position + text.size(); position != end;) {
    const char* const begin = position;
    const std::uint32_t code_point = Utf8::decode_valid(position);
    escaped += is_unsafe_code_point(code_point) ? std::format("\\u{:04x}", code_point)
                                                : std::string(begin, position);
  }
  return escaped;
}

std::string quote_text(std::string_view text) {
  if (!is_utf8(text)) return '"' + escape_for_terminal(text) + '"';
  return '"' +
         escape_for_terminal(
             absl::StrReplaceAll(std::string(text), {{"\\", "\\\\"}, {"\"", "\\\""}})) +
         '"';
}

std::string quote_if_needed(std::string_view key) {
  std::string quoted = quote_text(key);
  const bool is_plain = !key.empty() && quoted.size() == key.size() + 2 && !key.contains(' ');
  return is_plain ? std::string(key) : quoted;
}

std::string format_thousands(std::int64_t count) {
  return fmt::format("{}", fmt::group_digits(count));
}

std::string format_plural(std::int64_t count, std::string_view noun) {
  return std::format("{} {}{}", format_thousands(count), noun, count == 1 ? "" : "s");
}

std::string format_duration(std::int64_t milliseconds) {
  const absl::Duration duration = absl::Milliseconds(milliseconds);
  return absl::FormatDuration(duration < absl::Minutes(1) ? duration
                                                          : absl::Ceil(duration, absl::Seconds(1)));
}

void print_line(std::string_view line) { std::print("{}\n", escape_for_terminal(line)); }

void print_warning(std::string_view line) {
  std::fputs(std::format("allotctl: {}\n", escape_for_terminal(line)).c_str(), stderr);
}

void flush_output() {
  if (std::fflush(stdout) == 0) return;
  throw std::system_error(errno, std::generic_category(), "cannot write the output");
}

void print_table(const std::vector<Row>& rows) {
  // One long key must not push the other columns off the screen.
  constexpr std::size_t kMaxColumnWidth = 48;
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t n = 0; n < row.size(); ++n) {
      widths[n] = std::clamp(count_code_points(row[n]), widths[n], kMaxColumnWidth);
    }
  }
  for (const Row& row : rows) {
    std::string line;
    // Clang cannot compile a dynamic width with libstdc++'s std::format.
    for (std::size_t n = 0; n < row.size(); ++n) line += fmt::format("{:<{}}  ", row[n], widths[n]);
    absl::StripTrailingAsciiWhitespace(&line);
    print_line(line);
  }
}

void ProgressReporter::update(std::string_view line) {
  const auto now = std::chrono::steady_clock::now();
  if (now - last_printed_at_ < std::chrono::seconds(1)) return;
  last_printed_at_ = now;
  print_warning(line);
}

std::string format_rate(const Json& limit_spec) {
  if (limit_spec.value("unlimited", false)) return "unlimited";
  std::string text = format_thousands(limit_spec.at("limit"));
  if (limit_spec.contains("per")) {
    const std::string per = limit_spec["per"];
    text += per == "1s" ? "/s" : '/' + per;
  }
  if (limit_spec.contains("burst") && limit_spec["burst"] != limit_spec["limit"]) {
    text += ", burst " + format_thousands(limit_spec["burst"]);
  }
  return text;
}

std::string format_max_per_period(const Json& budget) {
  return std::format("{}{}{}.{}", format_max_allowed(budget),
                     budget.at("per_key") ? ", for each key" : "",
                     budget.at("enforcement") == "local" ? ", at each agent" : "",
                     budget.at("shadow") ? " But it is a shadow, so nothing is refused." : "");
}

std::string decode_key(const Json& item) {
  if (!item.contains("key_escaped")) return item.value("key", "");
  const std::string text = item["key_escaped"];
  std::string scratch;
  return std::string(http::decode_path_segment(text, scratch).value_or(text));
}

std::string format_value(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string dump_json(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace allot::ctl
