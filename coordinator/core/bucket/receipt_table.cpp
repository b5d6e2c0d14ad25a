#include "coordinator/core/bucket/receipt_table.h"

#include <algorithm>
#include <limits>

namespace allot::coordinator {
namespace {

// Keeps one call short, since each obsolete receipt costs a write of its bucket.
constexpr std::size_t kMaxObsoleteReceipts = 2048;

}  // namespace

std::span<const Receipt> ReceiptTable::find(const BucketId& bucket) const {
  if (empty()) return {};
  const auto found = by_bucket_.find(bucket);
  return found == by_bucket_.end() ? std::span<const Receipt>() : found->second;
}

const Receipt* ReceiptTable::find(const BucketId& bucket, Incarnation source) const {
  for (const Receipt& receipt : find(bucket)) {
    if (receipt.id.source == source) return &receipt;
  }
  return nullptr;
}

void ReceiptTable::put(const BucketId& bucket, std::uint32_t shard, const Receipt& receipt) {
  if (const Receipt* previous = find(bucket, receipt.id.source)) erase(AdjustmentId(previous->id));
  if (by_id_.size() >= kMaxReceipts) return;
  if (by_id_.insert({receipt.id, {bucket, shard, receipt.recorded_at}}).second)
    by_bucket_[bucket].push_back(receipt);
}

void ReceiptTable::erase(const AdjustmentId& id) {
  const auto location = by_id_.find(id);
  if (location == by_id_.end()) return;
  const auto bucket = by_bucket_.find(location->second.bucket);
  auto& receipts = bucket->second;
  receipts.erase(std::ranges::find(receipts, id, &Receipt::id));
  if (receipts.empty()) by_bucket_.erase(bucket);
  by_id_.erase(location);
}

void ReceiptTable::erase_shards(ShardSet shards) {
  absl::erase_if(by_id_, [&](const auto& position) {
    if (!shards.contains(position.second.shard)) return false;
    by_bucket_.erase(position.second.bucket);
    return true;
  });
}

ReceiptTable::ObsoleteReceipts ReceiptTable::find_below(AdjustmentId watermark,
                                                        ShardSet shards) const {
  ObsoleteReceipts obsolete;
  for (auto position = by_id_.lower_bound({watermark.source, 0});
       position != by_id_.end() && position->first < watermark &&
       obsolete.size() < kMaxObsoleteReceipts;
       ++position) {
    if (shards.contains(position->second.shard))
      obsolete.emplace_back(position->first, position->second.bucket);
  }
  return obsolete;
}

// A source's lowest sequence is roughly its oldest, so a recent receipt skips the rest of it.
ReceiptTable::ObsoleteReceipts ReceiptTable::find_expired(Time now, ShardSet shards) const {
  constexpr std::uint64_t kMaxSequence = std::numeric_limits<std::uint64_t>::max();
  ObsoleteReceipts obsolete;
  for (auto position = by_id_.begin();
       position != by_id_.end() && obsolete.size() < kMaxObsoleteReceipts;) {
    const auto& [id, location] = *position;
    if (location.recorded_at > now - kReceiptRetention) {
      position = by_id_.upper_bound({id.source, kMaxSequence});
      continue;
    }
    if (shards.contains(location.shard)) obsolete.emplace_back(id, location.bucket);
    ++position;
  }
  return obsolete;
}

}  // namespace allot::coordinator
