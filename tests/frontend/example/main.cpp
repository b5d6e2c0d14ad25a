#include <allot/limiter.h>

#include <iostream>

// Usage: example COORDINATOR_URL. Makes three checks on the budget "api".
int main(int argc, char** argv) {
  if (argc != 2) return 2;
  allot::Limiter limiter({.coordinator = argv[1]});
  if (!limiter.ready(std::chrono::seconds(30))) return 1;
  for (int n = 0; n < 3; ++n) {
    const allot::CheckResult result = limiter.check({.budget = "api", .key = "alice"});
    if (!result.status.ok()) {
      std::cerr << result.status.message << '\n';
      return 1;
    }
    std::cout << (result.allowed ? "allowed" : "refused") << '\n';
  }
}
