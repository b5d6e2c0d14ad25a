#pragma once

#include <functional>
#include <string_view>

namespace allot {

// Returns the release version, such as "0.1.0".
std::string_view get_release_version();

// Configures signals, resource limits and logging, and returns the exit code of `body`. If `body`
// throws, logs the exception and returns 1.
int run_main(std::move_only_function<int()> body) noexcept;

}  // namespace allot
