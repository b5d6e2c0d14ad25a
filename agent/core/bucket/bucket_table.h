#pragma once

#include <absl/cleanup/cleanup.h>
#include <boost/intrusive/slist.hpp>
#include <boost/unordered/unordered_flat_set.hpp>

#include <functional>

#include "agent/core/bucket/bucket_state.h"
#include "common/base/prefetch.h"
#include "common/base/timer_heap.h"

namespace allot::agent {

// Owns the agent's buckets, runs their timers, queues their reports and evicts the idle ones. A
// bucket never moves, and only tick() and reschedule_or_evict_bucket() evict it. The const methods
// may run concurrently.
class BucketTable {
 public:
  explicit BucketTable(Ledger& ledger) : ledger_(ledger) {}

  [[nodiscard]] BucketState* find(const BudgetState& budget_state, std::string_view key) const;
  BucketState& add(const std::shared_ptr<BudgetState>& budget_state, std::string_view key);
  BucketState& find_or_add(const std::shared_ptr<BudgetState>& budget_state, std::string_view key) {
    BucketState* bucket = find(*budget_state, key);
    return bucket != nullptr ? *bucket : add(budget_state, key);
  }
  // Null if no bucket has `index`.
  [[nodiscard]] BucketState* find_by_index(std::uint32_t index) const {
    return index < buckets_.size() && *buckets_[index] ? &**buckets_[index] : nullptr;
  }
  [[gnu::always_inline]] void prefetch_bucket(std::uint32_t index) const {
    if (index < buckets_.size()) prefetch(buckets_[index].get());
  }
  [[nodiscard]] std::size_t size() const { return buckets_.size() - free_indexes_.size(); }
  void for_each(ShardSet shards, std::function_ref<void(BucketState&)> visit);

  // Every change to a bucket outside the fast path must be followed by one of these three.
  void reschedule_bucket(BucketState& bucket, const AgentContext& context);
  // Returns a guard that reschedules `bucket` when the scope ends. `context` must outlive it.
  [[nodiscard]] auto reschedule_on_exit(BucketState& bucket, const AgentContext& context) {
    return absl::Cleanup([this, &bucket, &context] { reschedule_bucket(bucket, context); });
  }
  // For a caller that no longer uses `bucket`. With many short-lived keys, immediate eviction lets
  // the next bucket reuse memory that is still in the CPU cache.
  void reschedule_or_evict_bucket(BucketState& bucket, const AgentContext& context);

  [[nodiscard]] bool has_reports(ShardSet shards) const {
    return static_cast<bool>((urgent_queue_.get_shards() | normal_queue_.get_shards()) & shards);
  }
  // Buckets with pending items or a recall come first. Null if `shards` have none.
  BucketState* pop_report_queue(ShardSet shards);

  [[nodiscard]] Time get_deadline() const { return timers_.get_next_deadline(); }
  void tick(const AgentContext& context);

 private:
  // Buckets that need a report, in one FIFO queue for each shard, since a link carries only the
  // reports of its shards.
  class ReportQueue {
   public:
    [[nodiscard]] ShardSet get_shards() const { return nonempty_shards_; }
    void push(BucketState& bucket);
    // Null if `shards` have none. Round-robin, so that no shard starves while frames are full.
    BucketState* pop(ShardSet shards);

   private:
    using Queue = boost::intrusive::slist<BucketState, boost::intrusive::cache_last<true>,
                                          boost::intrusive::constant_time_size<false>>;
    std::array<Queue, kShardCount> queues_;
    ShardSet nonempty_shards_;
    std::uint32_t next_shard_ = 0;
  };
  struct Key {
    const BudgetState* budget_state;
    std::string_view text;
    std::uint64_t hash;
  };
  struct KeyHashEqual {
    using is_avalanching = void;  // NOLINT(readability-identifier-naming): Boost's name.
    using is_transparent = void;  // NOLINT(readability-identifier-naming): Boost's name.
    std::size_t operator()(const Key& key) const { return key.hash; }
    std::size_t operator()(const BucketState* bucket) const { return bucket->hash; }
    bool operator()(const BucketState* a, const BucketState* b) const { return a == b; }
    bool operator()(const Key& key, const BucketState* bucket) const {
      return key.budget_state == bucket->budget_state.get() && key.text == bucket->key;
    }
  };
  // Several tables, so that one rehash never takes long.
  static constexpr std::size_t kTableCount = 64;
  using Table = boost::unordered_flat_set<BucketState*, KeyHashEqual, KeyHashEqual>;

  static std::size_t get_table_index(std::uint64_t hash) { return (hash >> 16U) % kTableCount; }
  void enqueue_report(BucketState& bucket, const AgentContext& context);
  [[nodiscard]] Time get_eviction_time(const BucketState& bucket) const;
  void schedule_timer(BucketState& bucket, std::optional<Time> update_at, Time now);
  void evict_bucket(BucketState& bucket);

  Ledger& ledger_;
  std::array<Table, kTableCount> tables_;
  std::vector<std::unique_ptr<std::optional<BucketState>>> buckets_;
  std::vector<std::uint32_t> free_indexes_;
  std::uint64_t last_instance_id_ = 0;
  ReportQueue urgent_queue_;
  ReportQueue normal_queue_;
  TimerHeap<std::uint32_t> timers_;
};

}  // namespace allot::agent
