#include "agent/core/bucket/bucket_table.h"

namespace allot::agent {
namespace {

using namespace std::chrono_literals;

// A cold bucket is kept this long in case it becomes hot, unless there are kMaxIdleBuckets already.
constexpr Duration kIdleRetention = 2s;
constexpr std::size_t kMaxIdleBuckets = 16'384;

// Lets many timers expire in one tick.
Time round_up_time(Time time, Duration step) {
  return time == kNever ? kNever : time + step - time.time_since_epoch() % step;
}

}  // namespace

void BucketTable::ReportQueue::push(BucketState& bucket) {
  queues_[bucket.shard].push_back(bucket);
  nonempty_shards_ |= ShardSet::make_single(bucket.shard);
}

BucketState* BucketTable::ReportQueue::pop(ShardSet shards) {
  const ShardSet ready = nonempty_shards_ & shards;
  if (!ready) return nullptr;
  const ShardSet later = ready & ShardSet::make_range_from(next_shard_);
  const std::uint32_t shard = *(later ? later : ready);
  next_shard_ = (shard + 1) % kShardCount;
  Queue& queue = queues_[shard];
  BucketState& bucket = queue.front();
  queue.pop_front();
  if (queue.empty()) {
    nonempty_shards_ -= ShardSet::make_single(shard);
  } else {
    prefetch(&queue.front());
  }
  return &bucket;
}

BucketState* BucketTable::find(const BudgetState& budget_state, std::string_view key) const {
  const Key lookup_key{&budget_state, key, budget_state.hash_key(key)};
  const Table& table = tables_[get_table_index(lookup_key.hash)];
  const auto found = table.find(lookup_key);
  return found == table.end() ? nullptr : *found;
}

BucketState& BucketTable::add(const std::shared_ptr<BudgetState>& budget_state,
                              std::string_view key) {
  if (free_indexes_.empty()) {
    free_indexes_.push_back(static_cast<std::uint32_t>(buckets_.size()));
    buckets_.push_back(std::make_unique<std::optional<BucketState>>());
  }
  const std::uint32_t index = free_indexes_.back();
  free_indexes_.pop_back();
  if (!free_indexes_.empty()) prefetch_bucket(free_indexes_.back());
  BucketState& bucket =
      buckets_[index]->emplace(budget_state, key, index, ++last_instance_id_, ledger_);
  ++budget_state->key_count;
  tables_[get_table_index(bucket.hash)].insert(&bucket);
  return bucket;
}

void BucketTable::for_each(ShardSet shards, std::function_ref<void(BucketState&)> visit) {
  for (std::uint32_t index = 0; index < buckets_.size(); ++index) {
    if (BucketState* bucket = find_by_index(index);
        bucket != nullptr && shards.contains(bucket->shard))
      visit(*bucket);
  }
}

void BucketTable::evict_bucket(BucketState& bucket) {
  tables_[get_table_index(bucket.hash)].erase(&bucket);
  --bucket.budget_state->key_count;
  free_indexes_.push_back(bucket.index);
  buckets_[bucket.index]->reset();
}

void BucketTable::enqueue_report(BucketState& bucket, const AgentContext& context) {
  bucket.update_state(context);
  if (bucket.is_linked() || !bucket.needs_report(context)) return;
  (bucket.lease.has_pending_items() || bucket.lease.is_recalled() ? urgent_queue_ : normal_queue_)
      .push(bucket);
}

Time BucketTable::get_eviction_time(const BucketState& bucket) const {
  const bool is_recurring = bucket.demand.has_repeated_checks() ||
                            bucket.fleet_estimate.is_exhausted(bucket.lease.get_report_time());
  const bool has_capacity = size() <= (is_recurring ? 4 * kMaxIdleBuckets : kMaxIdleBuckets);
  return has_capacity && !bucket.budget_state->deleted
             ? std::max(bucket.demand.get_last_check_time(), bucket.lease.get_report_time()) +
                   kIdleRetention
             : Time();
}

void BucketTable::schedule_timer(BucketState& bucket, std::optional<Time> update_at, Time now) {
  const Time at = std::max(now, update_at ? *update_at : get_eviction_time(bucket));
  timers_.schedule_timer(bucket.timer_at_,
                         update_at ? round_up_time(at, 1ms) : round_up_time(at, 8ms), bucket.index);
}

void BucketTable::reschedule_bucket(BucketState& bucket, const AgentContext& context) {
  enqueue_report(bucket, context);
  schedule_timer(bucket, bucket.get_next_update_time(context), context.get_time());
}

void BucketTable::reschedule_or_evict_bucket(BucketState& bucket, const AgentContext& context) {
  enqueue_report(bucket, context);
  const std::optional<Time> update_at = bucket.get_next_update_time(context);
  if (!update_at && get_eviction_time(bucket) <= context.get_time()) return evict_bucket(bucket);
  schedule_timer(bucket, update_at, context.get_time());
}

BucketState* BucketTable::pop_report_queue(ShardSet shards) {
  BucketState* bucket = urgent_queue_.pop(shards);
  return bucket != nullptr ? bucket : normal_queue_.pop(shards);
}

void BucketTable::tick(const AgentContext& context) {
  // The rest stay due, so that many timers cannot block checks for long.
  constexpr int kMaxTimersPerTick = 4096;
  for (int count = 0; count < kMaxTimersPerTick; ++count) {
    const auto due = timers_.pop_expired(context.get_time());
    if (!due) return;
    BucketState* bucket = find_by_index(due->item);
    if (bucket == nullptr || bucket->timer_at_ != due->deadline) continue;
    bucket->timer_at_ = kNever;
    reschedule_or_evict_bucket(*bucket, context);
  }
}

}  // namespace allot::agent
