#pragma once

#include <absl/container/btree_map.h>
#include <absl/container/inlined_vector.h>
#include <boost/unordered/unordered_flat_map.hpp>

#include <span>

#include "coordinator/core/bucket/hash_index.h"

namespace allot::coordinator {

// Above this count, adjustments are applied without a receipt, so a resent one may count twice.
inline constexpr std::size_t kMaxReceipts = 1'000'000;
// How long a receipt is kept if its source never sends a watermark above it.
inline constexpr Duration kReceiptRetention = std::chrono::days(35);

// For each bucket, the last applied adjustment of each source that may resend it. Few buckets have
// one at any time, so receipts are stored separately from the buckets. Not thread-safe.
class ReceiptTable {
 public:
  explicit ReceiptTable(std::uint64_t seed) : by_bucket_(0, BucketHash{seed}) {}

  [[nodiscard]] bool empty() const { return by_id_.empty(); }
  [[nodiscard]] std::span<const Receipt> find(const BucketId& bucket) const;
  // Returns null if `bucket` has no receipt of `source`.
  [[nodiscard]] const Receipt* find(const BucketId& bucket, Incarnation source) const;
  // Replaces the bucket's receipt of the same source.
  void put(const BucketId& bucket, std::uint32_t shard, const Receipt& receipt);
  void erase(const AdjustmentId& id);
  void erase_shards(ShardSet shards);

  // Both return a bounded number of the receipts in `shards` that are no longer needed: those of
  // `watermark.source` with a lower sequence, or those that are older than kReceiptRetention.
  using ObsoleteReceipts = std::vector<std::pair<AdjustmentId, BucketId>>;
  [[nodiscard]] ObsoleteReceipts find_below(AdjustmentId watermark, ShardSet shards) const;
  [[nodiscard]] ObsoleteReceipts find_expired(Time now, ShardSet shards) const;

 private:
  struct Location {
    BucketId bucket;
    std::uint32_t shard = 0;
    Time recorded_at;
  };

  boost::unordered_flat_map<BucketId, absl::InlinedVector<Receipt, 1>, BucketHash> by_bucket_;
  absl::btree_map<AdjustmentId, Location> by_id_;
};

}  // namespace allot::coordinator
