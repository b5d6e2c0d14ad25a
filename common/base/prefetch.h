#pragma once

#include <cstddef>

namespace allot {

// Prefetches `object` into the CPU cache. A batch of checks on cold buckets exceeds the cache, so
// without this their cache misses are serialized.
template <class Object>
[[gnu::always_inline]] inline void prefetch(const Object* object) {
  constexpr std::size_t kLineBytes = 64;
  const auto* bytes = reinterpret_cast<const char*>(object);
  for (std::size_t offset = 0; offset < sizeof(Object); offset += kLineBytes)
    __builtin_prefetch(bytes + offset);
  __builtin_prefetch(bytes + sizeof(Object) - 1);
}

}  // namespace allot
