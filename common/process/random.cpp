#include "common/process/random.h"

#include <openssl/rand.h>

#include <array>
#include <bit>
#include <stdexcept>

namespace allot {

std::uint64_t get_secure_random() {
  std::array<unsigned char, sizeof(std::uint64_t)> bytes{};
  if (RAND_bytes(bytes.data(), bytes.size()) != 1) {
    throw std::runtime_error("the system's random number generator failed");
  }
  return std::bit_cast<std::uint64_t>(bytes);
}

}  // namespace allot
