#pragma once

#include <cstdio>
#include <cstdlib>

namespace allot {

// Aborts unless `condition` is true. For bugs, never for invalid input. It is enabled in release
// builds, because a process with inconsistent accounting must not grant tokens.
inline void invariant(bool condition, const char* message) {
  if (condition) [[likely]]
    return;
  static_cast<void>(std::fprintf(stderr, "invariant violated: %s\n", message));
  std::abort();
}

}  // namespace allot
