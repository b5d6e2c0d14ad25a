#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "common/wire/messages.h"
#include "common/wire/shard.h"

namespace allot::coordinator {

// Seeded, because clients choose the keys.
struct BucketHash {
  using is_avalanching = void;  // NOLINT(readability-identifier-naming): Boost's name.
  std::uint64_t seed = 0;

  std::size_t operator()(BudgetId budget, std::string_view key) const {
    return hash_bytes(key, seed + budget * 0x9E3779B97F4A7C15);
  }
  std::size_t operator()(const BucketId& bucket) const {
    return (*this)(bucket.budget, bucket.key);
  }
};

// A hash table of indexes into an external array. Each four-byte slot holds an index and as many
// hash bits as fit above it. A lookup and the following insertion touch one cache line, where
// Boost's tables touch two and the item. Not thread-safe.
class HashIndex {
 public:
  using Index = std::uint32_t;
  static constexpr Index kNotFound = ~Index{0};

  [[nodiscard]] std::size_t capacity() const { return slots_.size(); }

  // Returns the first index with `hash` for which `matches(index)` holds, or kNotFound.
  template <class Matches>
  [[nodiscard]] Index find(std::uint64_t hash, Matches matches) const {
    const std::uint32_t slot = slots_[probe_slots(hash, matches)];
    return slot == kEmpty ? kNotFound : decode_index(slot);
  }

  // Indexes are added in order, from 0. `get_hash(index)` rehashes the earlier ones on growth.
  template <class GetHash>
  void add(Index index, std::uint64_t hash, GetHash get_hash) {
    if (used_slot_count_ >= capacity() / 4 * 3) rebuild(index, get_hash);
    insert(index, hash);
  }

  void remove(Index index, std::uint64_t hash) { get_slot(index, hash) = kTombstone; }
  void replace_index(Index index, std::uint64_t hash, Index new_index) {
    get_slot(index, hash) = encode_slot(new_index, hash);
  }

  // Rebuilds with the indexes below `count`, and capacity for at least `reserve_count` in total.
  template <class GetHash>
  void rebuild(Index count, GetHash get_hash, std::size_t reserve_count = 0) {
    const std::size_t slot_count =
        std::bit_ceil(std::max<std::size_t>(count, reserve_count) * 3 / 2 + kMinCapacity);
    if (slot_count != capacity()) slots_ = std::vector<std::uint32_t>();
    slots_.assign(slot_count, kEmpty);
    used_slot_count_ = 0;
    for (Index index = 0; index < count; ++index) insert(index, get_hash(index));
  }

 private:
  static constexpr std::size_t kMinCapacity = 16;
  static constexpr std::uint32_t kEmpty = 0;
  static constexpr std::uint32_t kTombstone = 1;
  static constexpr std::uint32_t kIndexBias = 2;

  [[nodiscard]] std::uint32_t get_mask() const {
    return static_cast<std::uint32_t>(capacity() - 1);
  }
  [[nodiscard]] Index decode_index(std::uint32_t slot) const {
    return (slot & get_mask()) - kIndexBias;
  }
  [[nodiscard]] std::uint32_t encode_slot(Index index, std::uint64_t hash) const {
    return (static_cast<std::uint32_t>(hash) & ~get_mask()) | (index + kIndexBias);
  }

  // Returns the matching slot, or else the empty slot that ends the probe sequence.
  template <class Matches>
  [[nodiscard]] std::size_t probe_slots(std::uint64_t hash, Matches matches) const {
    for (std::size_t position = hash & get_mask();; position = (position + 1) & get_mask()) {
      const std::uint32_t slot = slots_[position];
      if (slot == kEmpty) return position;
      if ((slot ^ static_cast<std::uint32_t>(hash)) > get_mask() || slot == kTombstone) continue;
      if (matches(decode_index(slot))) return position;
    }
  }
  std::uint32_t& get_slot(Index index, std::uint64_t hash) {
    return slots_[probe_slots(hash, [index](Index found) { return found == index; })];
  }
  void insert(Index index, std::uint64_t hash) {
    slots_[probe_slots(hash, [](Index) { return false; })] = encode_slot(index, hash);
    ++used_slot_count_;
  }

  std::vector<std::uint32_t> slots_ = std::vector<std::uint32_t>(kMinCapacity);
  std::size_t used_slot_count_ = 0;  // Including tombstones.
};

}  // namespace allot::coordinator
