#pragma once

#include <optional>
#include <string>

#include "common/base/units.h"

// Parsers of command-line values. Invalid input throws a std::exception with a valid example.
namespace allot::ctl {

struct Rate {
  std::int64_t limit = 0;
  std::optional<std::string> period;
};

// Accepts values such as 1000, 1,000, 2.5k or 2M.
std::int64_t parse_count(std::string_view argument_name, std::string_view text);
// Accepts a count, optionally followed by a slash and a period.
Rate parse_rate(std::string_view text);
// Accepts values such as 500ms, 30s or 0.
std::chrono::milliseconds parse_duration(std::string_view argument_name, const std::string& text);

}  // namespace allot::ctl
