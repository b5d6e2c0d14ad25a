#pragma once

#include <array>
#include <mutex>

#include "coordinator/store/etcd/budget_index.h"
#include "coordinator/store/etcd/etcd_lease.h"

namespace allot::coordinator::etcd {

// Stores each shard's bucket records as a log of batches of entries, in key order. A batch's sort
// key is the revision of its session's last write, then a counter. An owner writes its assignment
// after all writes of previous owners, so its batches sort after theirs.
//
// Compaction writes the live entries at keys just after its last input, and then erases the inputs.
// Each step requires that input to exist, so any number of compactions may run concurrently.
//
// One thread may append while others read and compact.
class EtcdBucketLog {
 public:
  using BucketWrites = decltype(WriteBatch::bucket_records);

  explicit EtcdBucketLog(const BudgetIndex& budget_index) : budget_index_(budget_index) {}

  // Adds the `records` of known budgets to `txn`, and writes it through `fence` whenever it is
  // full.
  void append_records(const BucketWrites& records, const KeyLayout& keys, Fence& fence, Txn& txn);
  void read_shard(EtcdClient& client, std::uint32_t shard, Store::BucketVisitor visit);

  // Restricts compaction to `shards`.
  void set_owned_shards(const std::vector<OwnedShard>& shards);
  // Makes the next compact_if_due() of each shard scan it for dropped budgets.
  void mark_all_for_purge();
  [[nodiscard]] bool is_any_compaction_due() const;
  // Returns whether compaction was due.
  bool compact_if_due(EtcdClient& client, MemberSessionId session_id, std::uint32_t shard);

 private:
  // A weight is a size in bytes, plus a fixed overhead for each etcd key.
  struct ShardStats {
    bool owned = false;
    bool needs_purge = false;
    std::size_t weight = 0;
    std::size_t live_weight = 0;  // The weight of the live entries at the last read.
    [[nodiscard]] bool is_compaction_due() const;
  };

  const BudgetIndex& budget_index_;
  std::uint64_t batch_count_ = 0;
  mutable std::mutex mutex_;
  std::array<ShardStats, kShardCount> shard_stats_;
};

}  // namespace allot::coordinator::etcd
