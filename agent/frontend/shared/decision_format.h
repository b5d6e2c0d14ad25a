#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "agent/core/check.h"

// Formatting of decisions that all frontends share.
namespace allot::agent::runtime {

// Returns a name such as "too_large".
std::string_view get_reason_name(DenyReason reason);

// Returns the error message for a client. `budget` may contain any bytes.
std::string format_check_error(CheckError error, std::string_view budget);

// Round `delay` up to at least 1, so that a client never retries early. It must not be kForever.
constexpr std::int64_t ceil_milliseconds(Duration delay) {
  return std::max<std::int64_t>(1, std::chrono::ceil<std::chrono::milliseconds>(delay).count());
}
constexpr std::int64_t ceil_seconds(Duration delay) {
  return std::max<std::int64_t>(1, std::chrono::ceil<std::chrono::seconds>(delay).count());
}

}  // namespace allot::agent::runtime
