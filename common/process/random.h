#pragma once

#include <cstdint>

namespace allot {

// Cryptographically secure. Thread-safe. Throws std::runtime_error if the generator fails.
std::uint64_t get_secure_random();

}  // namespace allot
