#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace allot {

inline constexpr std::uint32_t kShardCount = 64;

class ShardSet {
 public:
  constexpr ShardSet() = default;
  static constexpr ShardSet make_full() { return ShardSet(~std::uint64_t{0}); }
  static constexpr ShardSet make_single(std::uint32_t shard) {
    return ShardSet(std::uint64_t{1} << shard);
  }
  static constexpr ShardSet make_range_from(std::uint32_t first) {
    return ShardSet(make_full().bits_ << first);
  }

  [[nodiscard]] constexpr bool contains(std::uint32_t shard) const {
    return (bits_ >> shard & 1U) != 0;
  }
  [[nodiscard]] constexpr int size() const { return std::popcount(bits_); }
  constexpr explicit operator bool() const { return bits_ != 0; }
  constexpr bool operator==(const ShardSet&) const = default;

  constexpr ShardSet operator|(ShardSet other) const { return ShardSet(bits_ | other.bits_); }
  constexpr ShardSet operator&(ShardSet other) const { return ShardSet(bits_ & other.bits_); }
  constexpr ShardSet operator-(ShardSet other) const { return ShardSet(bits_ & ~other.bits_); }
  constexpr void operator|=(ShardSet other) { bits_ |= other.bits_; }
  constexpr void operator-=(ShardSet other) { bits_ &= ~other.bits_; }

  // A ShardSet is its own iterator, in ascending shard order.
  [[nodiscard]] constexpr ShardSet begin() const { return *this; }
  static constexpr ShardSet end() { return {}; }
  constexpr std::uint32_t operator*() const { return std::countr_zero(bits_); }
  constexpr void operator++() { bits_ &= bits_ - 1; }

 private:
  constexpr explicit ShardSet(std::uint64_t bits) : bits_(bits) {}

  std::uint64_t bits_ = 0;
};

// XXH3, 64 bits.
std::uint64_t hash_bytes(std::string_view bytes, std::uint64_t seed);

// Part of the protocol: a bucket's shard is XXH3(key, seed = XXH3(budget name, seed = 0)) mod 64.
inline std::uint64_t compute_shard_seed(std::string_view budget) { return hash_bytes(budget, 0); }
inline std::uint32_t compute_shard(std::uint64_t seed, std::string_view key) {
  return static_cast<std::uint32_t>(hash_bytes(key, seed) % kShardCount);
}

}  // namespace allot
