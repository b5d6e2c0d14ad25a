#pragma once

#include <string>
#include <string_view>

namespace allot::http {

inline constexpr std::string_view kProblemJson = "application/problem+json";

// Returns an RFC 9457 body. `detail` may be any bytes: it is truncated, and invalid UTF-8 is
// replaced. A non-empty `code` becomes the member `code`, which identifies the error to programs.
std::string format_problem(int status, std::string_view detail, std::string_view code = {});

}  // namespace allot::http
