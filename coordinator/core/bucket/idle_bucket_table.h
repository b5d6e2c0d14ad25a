#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>

#include "common/meter/meter.h"
#include "coordinator/core/bucket/hash_index.h"

namespace allot::coordinator {

// A bucket with no leases, as nearly all are.
struct IdleBucket {
  MeterState meter_state;
  Generation generation = 0;  // Of the revision that `meter_state` is counted under.
  TierId tier = 0;
  bool persisted = false;  // The store has a record of it.
  bool operator==(const IdleBucket&) const = default;
};

// An IdleBucket and its id, encoded as varints. With a key of up to about 18 bytes and no spend
// samples, it fits in the object's 40 bytes and needs no allocation.
class PackedBucket {
 public:
  struct IdView {
    BudgetId budget = 0;
    std::string_view key;
    bool operator==(const IdView&) const = default;
  };

  // `scratch` is a reusable encoding buffer.
  PackedBucket(IdView id, const IdleBucket& idle, std::string& scratch);
  PackedBucket(PackedBucket&& other) noexcept : bytes_(other.bytes_) { other.bytes_[0] = 0; }
  PackedBucket& operator=(PackedBucket&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~PackedBucket();

  [[nodiscard]] IdView get_id() const;
  [[nodiscard]] IdleBucket unpack() const;

 private:
  // If the first byte is 0, the rest is the encoding; otherwise it is a pointer to the encoding.
  [[nodiscard]] char* get_heap_buffer() const;
  [[nodiscard]] const char* data() const { return bytes_[0] != 0 ? get_heap_buffer() : &bytes_[1]; }

  std::array<char, 40> bytes_{};
};

// Holds the idle buckets. Each shard is split into partitions, so that neither growing nor sweeping
// one takes long. Not thread-safe.
class IdleBucketTable {
 public:
  static constexpr std::size_t kPartitionsPerShard = 8;
  static constexpr std::size_t kPartitionCount = kShardCount * kPartitionsPerShard;
  static std::uint32_t get_shard(std::size_t partition) {
    return static_cast<std::uint32_t>(partition / kPartitionsPerShard);
  }

  explicit IdleBucketTable(std::uint64_t seed) : hash_{seed} {}

  [[nodiscard]] std::optional<IdleBucket> find(std::uint32_t shard, const BucketId& bucket) const;
  // Prefetches `bucket` into the CPU cache. Consecutive calls overlap their memory latency.
  void prefetch_bucket(std::uint32_t shard, const BucketId& bucket) const;
  void put(std::uint32_t shard, const BucketId& bucket, const IdleBucket& idle);
  void erase(std::uint32_t shard, const BucketId& bucket);
  using Visitor = std::function_ref<void(PackedBucket::IdView)>;
  // Visits the buckets of one partition.
  void for_each(std::size_t partition_index, Visitor visit) const;
  // Visits and erases the buckets of `shard`.
  void clear(std::uint32_t shard, Visitor visit);
  [[nodiscard]] std::size_t size() const { return size_; }

  // sweep_partition() calls `callback`, which must not modify the table, for each bucket.
  enum class SweepAction : std::uint8_t { kKeep, kUpdate, kErase };
  using SweepCallback = std::function_ref<SweepAction(PackedBucket::IdView, IdleBucket&)>;
  // `prefetch_budget` is called a few buckets ahead. Returns the number of buckets visited.
  using PrefetchCallback = std::function_ref<void(BudgetId)>;
  std::size_t sweep_partition(std::size_t partition_index, PrefetchCallback prefetch_budget,
                              SweepCallback callback);

 private:
  using Index = HashIndex::Index;
  // The hash table holds only indexes into `buckets`, so its spare capacity costs four bytes per
  // bucket rather than forty.
  struct Partition {
    [[nodiscard]] Index size() const { return static_cast<Index>(buckets.size()); }
    [[nodiscard]] Index find(const BucketId& bucket, std::uint64_t hash) const;

    HashIndex hash_index;
    std::deque<PackedBucket> buckets;
  };

  // Uses the high half of `hash`, because HashIndex uses the low half.
  static std::size_t get_partition_index(std::uint32_t shard, std::uint64_t hash) {
    return shard * kPartitionsPerShard + (hash >> 32U) % kPartitionsPerShard;
  }
  [[nodiscard]] auto make_hasher(const Partition& partition) const {
    return [this, &partition](Index index) {
      const PackedBucket::IdView id = partition.buckets[index].get_id();
      return hash_(id.budget, id.key);
    };
  }

  BucketHash hash_;
  std::array<std::unique_ptr<Partition>, kPartitionCount> partitions_;
  std::size_t size_ = 0;
  std::string scratch_;
};

}  // namespace allot::coordinator
