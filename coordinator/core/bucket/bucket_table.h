#pragma once

#include "coordinator/core/bucket/bucket.h"
#include "coordinator/core/bucket/group_committer.h"
#include "coordinator/core/bucket/receipt_table.h"
#include "coordinator/core/shard_ownership.h"

namespace allot::coordinator {

// Owns all idle and active buckets, and writes their records. A full bucket with no leases equals a
// new one, so it is erased; no other bucket is. Not thread-safe.
class BucketTable {
 public:
  // An open bucket, or none. The destructor writes the bucket's record and moves it to the active
  // or idle table. At most one guard may exist at a time.
  class Guard {
   public:
    Guard() = default;
    Guard(BucketTable& table, Bucket* bucket) : table_(&table), bucket_(bucket) {}
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard() {
      if (bucket_ != nullptr) table_->close_bucket(*bucket_);
    }

    explicit operator bool() const { return bucket_ != nullptr; }
    Bucket& operator*() const { return *bucket_; }
    Bucket* operator->() const { return bucket_; }
    // Skips the destructor's work. The bucket must not have been modified.
    void cancel() { bucket_ = nullptr; }

   private:
    BucketTable* table_ = nullptr;
    Bucket* bucket_ = nullptr;
  };

  BucketTable(Catalog& catalog, const ShardOwnership& shards, GroupCommitter& committer,
              std::uint64_t seed)
      : catalog_(catalog), shards_(shards), committer_(committer), seed_(seed) {}

  // Opens the bucket as of `clock`. `tier` applies only if the bucket is new.
  Guard open_bucket(BudgetState& budget_state, const BucketId& id, std::uint32_t shard, TierId tier,
                    ClockReading clock) {
    return {*this, &load_bucket(budget_state, id, shard, tier, clock)};
  }
  // The guard is empty if another coordinator serves `key`.
  Guard open_if_served(BudgetState& budget_state, const std::string& key, ClockReading clock);
  // The guard is empty unless the bucket has leases or an open recall.
  Guard open_if_active(const BucketId& id, ClockReading clock) {
    return {*this, load_active(id, clock)};
  }
  // Read-only lookups. They create no bucket or record. The next lookup invalidates the result.
  const Bucket& get_bucket(BudgetState& budget_state, std::string_view key, ClockReading clock) {
    return load_bucket(budget_state, {budget_state.id, std::string(key)},
                       budget_state.get_shard(key), 0, clock);
  }
  const Bucket* find_active(const BucketId& id, ClockReading clock) {
    return load_active(id, clock);
  }
  // Prefetches the buckets of `reports` into the CPU cache.
  void prefetch_buckets(std::span<const BucketReport> reports);
  // Writes the record that must be committed before the bucket's next message is sent.
  void write_record_if_dirty(Bucket& bucket);

  [[nodiscard]] const ReceiptTable& get_receipts() const { return receipts_; }
  // `receipt` is written with the bucket's next record.
  void add_receipt(Bucket& bucket, const Receipt& receipt);
  // Erases the receipts from memory and from their buckets' records.
  void erase_receipts(const ReceiptTable::ObsoleteReceipts& obsolete, ClockReading clock);

  // Keeps the spending, because a key has one count across all tiers.
  void change_tier(Bucket& bucket, TierId tier);
  // Returns the bucket if `record` gave it a lease of kRecoveredLeaseHolder, or else null.
  const Bucket* restore_bucket(const BucketId& id, BucketRecord record, ClockReading clock);

  // A null `budget_state` selects every budget.
  [[nodiscard]] std::vector<BucketId> list_active_buckets(const BudgetState* budget_state,
                                                          ShardSet shards) const;
  // Writes all active buckets of `shards`, and the idle ones of non-persistent budgets.
  void persist_shards(ShardSet shards, ClockReading clock);
  void persist_buckets(std::span<const BucketId> ids, ClockReading clock);
  // Writes the idle buckets that pass `filter` in a few partitions. Returns the next partition.
  using BudgetFilter = std::function_ref<bool(BudgetId)>;
  std::size_t persist_idle_buckets(std::size_t partition, ShardSet shards, BudgetFilter filter,
                                   ClockReading clock);
  // Like persist_idle_buckets(), but appends the buckets to `ids` instead of writing them.
  std::size_t list_idle_buckets(std::size_t partition, ShardSet shards, BudgetFilter filter,
                                std::vector<BucketId>& ids) const;
  void erase_budget(const BudgetState& budget_state) { active_buckets_.erase(budget_state.id); }
  // Leaves the stored records unchanged.
  void erase_shards(ShardSet shards);

  [[nodiscard]] Time get_deadline() const { return next_sweep_at_; }
  // Erases full idle buckets and applies budget revisions to the others, a few partitions per call.
  // Returns whether this call completed a pass.
  bool sweep(Generation generation, ClockReading clock);
  // Returns the generation at which the last complete pass began.
  [[nodiscard]] Generation get_swept_generation() const { return swept_generation_; }
  // Restarts the pass, because buckets were loaded that are swept only up to `swept`.
  void restart_sweep(Generation swept, Time now);
  void schedule_sweep(Time now) { next_sweep_at_ = std::min(next_sweep_at_, now + kSweepInterval); }

 private:
  static constexpr Duration kSweepInterval = std::chrono::milliseconds(20);
  using SweepAction = IdleBucketTable::SweepAction;
  using ActiveBucketMap = boost::unordered_flat_map<BucketId, std::unique_ptr<Bucket>, BucketHash>;

  Bucket& load_bucket(BudgetState& budget_state, const BucketId& id, std::uint32_t shard,
                      TierId tier, ClockReading clock);
  Bucket* load_active(const BucketId& id, ClockReading clock);
  void close_bucket(Bucket& bucket);
  void prefetch_budget(BudgetId budget);
  // The state of a bucket that was empty when its shard's takeover ended, if a crash lost this
  // one's.
  [[nodiscard]] MeterState get_assumed_state(const Bucket& bucket, const Limit& limit) const;
  void initialize_as_empty(Bucket& bucket) const;
  void deactivate_bucket(Bucket& bucket);
  // Deletes the stored record instead if `record` is empty. Returns whether a record remains.
  bool write_record(const BucketId& id, std::uint32_t shard, const TokenPool& pool,
                    BucketRecord record, bool persisted);
  SweepAction sweep_bucket(std::uint32_t shard, PackedBucket::IdView id, IdleBucket& idle,
                           ClockReading clock);

  Catalog& catalog_;
  const ShardOwnership& shards_;
  GroupCommitter& committer_;
  std::uint64_t seed_;
  IdleBucketTable idle_buckets_{seed_};
  ReceiptTable receipts_{seed_};
  boost::unordered_flat_map<BudgetId, ActiveBucketMap> active_buckets_;
  BudgetId prefetched_budget_ = 0;
  std::optional<Bucket> scratch_bucket_;  // The open bucket, if it is not active.

  Time next_sweep_at_ = kNever;
  std::size_t next_partition_ = 0;
  Generation sweep_start_generation_ = 0;
  Generation swept_generation_ = 0;
  Time next_heartbeat_at_;
};

}  // namespace allot::coordinator
