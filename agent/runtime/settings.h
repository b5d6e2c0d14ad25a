#pragma once

#include <string>

#include "agent/include/allot/limiter.h"
#include "agent/runtime/runtime.h"

// Converts LimiterOptions, which configure both allot-agent and the library.
namespace allot::agent::runtime {

inline constexpr int kMaxExpectedAgents = 100'000;

// Throws std::invalid_argument unless `name` has 1 to kMaxNameBytes bytes.
void validate_agent_name(std::string_view name);

// Throws a std::exception that names the invalid option or file.
Options to_runtime_options(const LimiterOptions& options);

}  // namespace allot::agent::runtime
