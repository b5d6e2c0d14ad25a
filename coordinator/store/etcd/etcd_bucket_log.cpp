#include "coordinator/store/etcd/etcd_bucket_log.h"

#include <algorithm>

#include "coordinator/store/bucket_log_entry.h"
#include "coordinator/store/etcd/values.h"

namespace allot::coordinator::etcd {
namespace {

// A batch ends with the entry that reaches this size.
constexpr std::size_t kBatchBytes = 64 << 10;
constexpr std::size_t kKeyWeight = 512;
constexpr std::size_t kMinCompactionWeight = 256 << 10;
constexpr std::size_t kCompactionGrowthFactor = 4;
constexpr std::size_t kSortKeyBytes = 2 * kHexDigits;

std::size_t compute_batch_weight(const std::string& batch) { return batch.size() + kKeyWeight; }

std::string& get_writable_batch(std::vector<std::string>& batches) {
  if (batches.empty() || batches.back().size() >= kBatchBytes) batches.emplace_back();
  return batches.back();
}

struct ShardContents {
  std::string entries;
  std::string last_key;
  EtcdRevision revision = 0;
  std::size_t weight = 0;
};

struct LiveEntries {
  std::vector<std::string> batches;
  std::size_t weight = 0;
  bool skipped_dropped = false;
};

ShardContents fetch_shard(EtcdClient& client, std::uint32_t shard) {
  const std::string prefix = client.get_keys().get_bucket_log_prefix(shard);
  return retry_on_compaction([&] {
    ShardContents contents;
    contents.revision = client.scan_range({make_prefix_range(prefix)}, [&](KeyValue& key_value) {
      if (parse_hex(key_value.key, prefix.size()) >=
          static_cast<std::uint64_t>(key_value.mod_revision)) {
        throw std::runtime_error(
            "its keys were copied from another etcd; move it with a backup or an etcd snapshot");
      }
      decompress_batch(key_value.value, contents.entries);
      contents.weight += kKeyWeight;
      contents.last_key = std::move(key_value.key);
    });
    contents.weight += contents.entries.size();
    return contents;
  });
}

LiveEntries collect_live_entries(const ShardContents& contents, const BudgetIndex& budget_index) {
  LiveEntries live;
  const BudgetIndex::ReadView budgets(budget_index);
  for_each_live_entry(contents.entries, [&](const BucketLogEntry& entry) {
    if (budgets.is_dropped(entry.get_budget_id())) {
      live.skipped_dropped = true;
    } else {
      get_writable_batch(live.batches) += entry.get_bytes();
    }
  });
  for (const std::string& batch : live.batches) live.weight += compute_batch_weight(batch);
  return live;
}

// Returns false if a concurrent compaction erased the inputs.
bool rewrite_shard(EtcdClient& client, MemberSessionId session_id, std::uint32_t shard,
                   const ShardContents& contents, const LiveEntries& live) {
  const std::string prefix = client.get_keys().get_bucket_log_prefix(shard);
  // The last input may be the output of an earlier compaction, which read an earlier revision.
  const std::string key_prefix = contents.last_key.substr(0, prefix.size() + kSortKeyBytes) + '+' +
                                 to_hex(contents.revision) + to_hex(session_id);
  Txn txn;
  const auto try_write = [&] {
    return client.execute_txn(std::exchange(txn, {}).if_present(contents.last_key)).succeeded;
  };
  for (std::size_t index = 0; index < live.batches.size(); ++index) {
    if (txn.is_full() && !try_write()) return false;
    txn.put(key_prefix + to_hex(index), compress_batch(live.batches[index]));
  }
  txn.erase({prefix, get_successor_key(contents.last_key)});
  return try_write();
}

}  // namespace

bool EtcdBucketLog::ShardStats::is_compaction_due() const {
  return owned &&
         (needs_purge || weight > kCompactionGrowthFactor * live_weight + kMinCompactionWeight);
}

void EtcdBucketLog::append_records(const BucketWrites& records, const KeyLayout& keys, Fence& fence,
                                   Txn& txn) {
  std::array<std::vector<std::string>, kShardCount> batches;
  {
    const BudgetIndex::ReadView budgets(budget_index_);
    for (const auto& [bucket, record] : records) {
      const auto metadata = budgets.find(bucket.budget);
      if (!metadata) continue;
      const std::uint32_t shard = compute_shard(metadata->shard_seed, bucket.key);
      BucketLogEntry::append(bucket, record, get_writable_batch(batches[shard]));
    }
  }
  const std::string revision_prefix = to_hex(fence.resolve_last_revision());
  for (std::uint32_t shard = 0; shard < kShardCount; ++shard) {
    for (const std::string& batch : batches[shard]) {
      fence.flush_if_full(txn);
      txn.put(keys.get_bucket_log_prefix(shard) + revision_prefix + to_hex(++batch_count_),
              compress_batch(batch));
      const std::lock_guard lock(mutex_);
      shard_stats_[shard].owned = true;
      shard_stats_[shard].weight += compute_batch_weight(batch);
    }
  }
}

void EtcdBucketLog::read_shard(EtcdClient& client, std::uint32_t shard,
                               Store::BucketVisitor visit) {
  const ShardContents contents = fetch_shard(client, shard);
  const LiveEntries live = collect_live_entries(contents, budget_index_);
  for (const std::string& batch : live.batches) {
    for_each_entry(batch, [&](const BucketLogEntry& entry) {
      visit(entry.get_bucket_id(), entry.decode_record());
    });
  }
  const std::lock_guard lock(mutex_);
  ShardStats& stats = shard_stats_.at(shard);
  stats = {stats.owned, stats.needs_purge || live.skipped_dropped, contents.weight, live.weight};
}

void EtcdBucketLog::set_owned_shards(const std::vector<OwnedShard>& shards) {
  const std::lock_guard lock(mutex_);
  for (ShardStats& stats : shard_stats_) stats.owned = false;
  for (const OwnedShard& owned : shards) shard_stats_.at(owned.shard).owned = true;
}

void EtcdBucketLog::mark_all_for_purge() {
  const std::lock_guard lock(mutex_);
  for (ShardStats& stats : shard_stats_) stats.needs_purge = stats.needs_purge || stats.weight > 0;
}

bool EtcdBucketLog::is_any_compaction_due() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(shard_stats_, &ShardStats::is_compaction_due);
}

bool EtcdBucketLog::compact_if_due(EtcdClient& client, MemberSessionId session_id,
                                   std::uint32_t shard) {
  std::unique_lock lock(mutex_);
  const ShardStats initial_stats = shard_stats_[shard];
  lock.unlock();
  if (!initial_stats.is_compaction_due()) return false;
  const ShardContents contents = fetch_shard(client, shard);
  const LiveEntries live = collect_live_entries(contents, budget_index_);
  const bool should_rewrite = live.skipped_dropped || contents.weight > 2 * live.weight;
  if (should_rewrite && !rewrite_shard(client, session_id, shard, contents, live)) return true;
  lock.lock();
  ShardStats& stats = shard_stats_[shard];
  const std::size_t appended_weight = stats.weight - std::min(stats.weight, initial_stats.weight);
  stats = {stats.owned, false, appended_weight + (should_rewrite ? live.weight : contents.weight),
           live.weight};
  return true;
}

}  // namespace allot::coordinator::etcd
