// A C++20 application of the packaged library. Usage: consumer COORDINATOR_URL
// The coordinator must have an unused budget "library" with a limit of 2.
#include <allot/limiter.h>

#include <exception>
#include <iostream>

namespace {

// The count of uncaught exceptions is wrong if the library has a separate C++ runtime.
bool is_runtime_shared(const allot::LimiterOptions& invalid_options) {
  try {
    const allot::Limiter limiter(invalid_options);
  } catch (const std::exception& error) {
    std::cerr << "expected error: " << error.what() << '\n';
    return std::uncaught_exceptions() == 0;
  }
  return false;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  // The source of this program is not valid YAML.
  if (!is_runtime_shared({.coordinator = "not a URL"}) ||
      !is_runtime_shared({.budgets_file = __FILE__, .expected_agents = 1})) {
    return 3;
  }
  allot::Limiter limiter({.coordinator = argv[1]});
  if (!limiter.ready(std::chrono::seconds(30))) return 4;
  int allowed_count = 0;
  for (int n = 0; n < 3; ++n) allowed_count += limiter.check({.budget = "library"}).allowed ? 1 : 0;
  return allowed_count == 2 ? 0 : 5;
}
