#pragma once

#include <nlohmann/json_fwd.hpp>

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// Formatting and output. Keys, names and server messages are untrusted, and are escaped so that
// they cannot inject terminal control sequences.
namespace allot::ctl {

using Json = nlohmann::ordered_json;

// Escapes each control or invisible character as \uXXXX, which preserves the meaning of JSON and of
// a quoted YAML string. If `text` is not UTF-8, escapes each non-printable byte as \xXX.
std::string escape_for_terminal(std::string_view text);
// Returns `key` unchanged if it is one plain word, and otherwise quoted and escaped.
std::string quote_if_needed(std::string_view key);
std::string quote_text(std::string_view text);

// Such as 1,000,000.
std::string format_thousands(std::int64_t count);
// Such as "1 budget" and "2 budgets".
std::string format_plural(std::int64_t count, std::string_view noun);
// Such as 250ms, 4.5s or 1h2m3s.
std::string format_duration(std::int64_t milliseconds);

// Formats the limit of a budget, tier or override, such as "1,000/s, burst 2,000".
std::string format_rate(const Json& limit_spec);
// Returns a sentence with the maximum that `budget` allows in one period.
std::string format_max_per_period(const Json& budget);
// Returns the exact bytes of the key of `item`.
std::string decode_key(const Json& item);
// Returns a string unquoted, and any other value as JSON.
std::string format_value(const Json& value);
// Returns one line, with invalid UTF-8 replaced.
std::string dump_json(const Json& json);

// Each prints one escaped line: print_line to stdout, print_warning to stderr.
void print_line(std::string_view line);
void print_warning(std::string_view line);
inline void print_json(const Json& json) { print_line(dump_json(json)); }
// Throws if a write failed, as on a full disk.
void flush_output();

using Row = std::vector<std::string>;
// Aligns the columns.
void print_table(const std::vector<Row>& rows);

// Prints the progress of a long operation to stderr. Prints nothing in the first second.
class ProgressReporter {
 public:
  // Prints at most one line a second.
  void update(std::string_view line);

 private:
  std::chrono::steady_clock::time_point last_printed_at_ = std::chrono::steady_clock::now();
};

}  // namespace allot::ctl
