#include "coordinator/core/bucket/bucket_table.h"

#include "common/base/prefetch.h"

namespace allot::coordinator {
namespace {

using namespace std::chrono_literals;

// A crash loses capacity / kWriteAheadDivisor of a leased bucket, in exchange for fewer writes.
constexpr std::int64_t kWriteAheadDivisor = 100;
// A record outlasts the leases by this margin, so renewals need only one write per margin.
constexpr Duration kRecordValidityMargin = 1s;

void update_top_usage(BudgetState& budget_state, std::string_view key, const TokenPool& pool,
                      bool was_active = false, bool is_active = false) {
  if (!budget_state.get_budget().per_key) return;
  const Tokens used = pool.get_limit().capacity - pool.get_fleet_tokens();
  if (was_active || is_active)
    budget_state.top_usage.update_active_key(key, is_active ? used : Tokens());
  if (!is_active) budget_state.top_usage.update_idle_key(key, used);
}

// After a crash, a non-persistent bucket with no record starts empty. That bounds its spending, but
// not its debt or its clamped spending.
bool needs_record(const Bucket& bucket) {
  return bucket.should_persist() || bucket.pool.get_meter_state().clamped.amount ||
         bucket.pool.get_available_tokens() < Tokens();
}

}  // namespace

void BucketTable::prefetch_buckets(std::span<const BucketReport> reports) {
  for (const BucketReport& report : reports)
    idle_buckets_.prefetch_bucket(report.shard, report.bucket);
  for (const BucketReport& report : reports) prefetch_budget(report.bucket.budget);
}

void BucketTable::prefetch_budget(BudgetId budget) {
  if (std::exchange(prefetched_budget_, budget) == budget) return;
  const BudgetState* budget_state = catalog_.find(budget);
  if (budget_state == nullptr) return;
  prefetch(budget_state);
  prefetch(&budget_state->tiers.get_name(0));
  prefetch(&budget_state->get_budget());
}

Bucket* BucketTable::load_active(const BucketId& id, ClockReading clock) {
  const auto budget = active_buckets_.find(id.budget);
  if (budget == active_buckets_.end()) return nullptr;
  const auto found = budget->second.find(id);
  if (found == budget->second.end()) return nullptr;
  found->second->pool.advance_time(clock);
  return found->second.get();
}

BucketTable::Guard BucketTable::open_if_served(BudgetState& budget_state, const std::string& key,
                                               ClockReading clock) {
  const std::uint32_t shard = budget_state.get_shard(key);
  if (!shards_.serving.contains(shard)) return {};
  return open_bucket(budget_state, {budget_state.id, key}, shard, 0, clock);
}

Bucket& BucketTable::load_bucket(BudgetState& budget_state, const BucketId& id, std::uint32_t shard,
                                 TierId tier, ClockReading clock) {
  if (Bucket* bucket = load_active(id, clock)) return *bucket;
  if (std::optional<IdleBucket> found = idle_buckets_.find(shard, id)) {
    const bool outdated = found->generation != budget_state.get_generation();
    const bool persisted = found->persisted;
    tier = found->tier;
    Bucket& bucket =
        scratch_bucket_.emplace(id, &budget_state, shard, tier,
                                activate_bucket(budget_state, id.key, std::move(*found), clock));
    bucket.counted_as_key = bucket.in_idle_table = true;
    bucket.persisted = persisted;
    // persist_idle_buckets() may miss a bucket that leaves the idle table now.
    bucket.dirty = outdated || budget_state.force_persistence;
    initialize_as_empty(bucket);
    return bucket;
  }
  Bucket& bucket = scratch_bucket_.emplace(id, &budget_state, shard, tier,
                                           TokenPool(budget_state.get_limit(id.key, tier), clock));
  bucket.pool.advance_time(clock);
  initialize_as_empty(bucket);
  return bucket;
}

MeterState BucketTable::get_assumed_state(const Bucket& bucket, const Limit& limit) const {
  const ClockReading clock = bucket.pool.get_clock();
  if (!bucket.budget_state->state_lost_shards.contains(bucket.shard) ||
      !shards_.is_recovering(bucket.shard, clock.now) || requires_persistence(limit))
    return {};
  MeteredBucket assumed(
      limit, clock.with_time(shards_[bucket.shard].assumed_empty_at.value_or(clock.now)));
  assumed.spend(limit.to_scaled(limit.capacity));
  assumed.advance(clock, kFullRate);
  return std::move(assumed.get_state());
}

void BucketTable::initialize_as_empty(Bucket& bucket) const {
  MeterState assumed = get_assumed_state(bucket, bucket.pool.get_limit());
  if (assumed.empty()) return;
  TokenPool& pool = bucket.pool;
  const Limit limit = pool.get_limit();
  if (pool.is_unused() && pool.get_leases().empty())
    return pool.assign_meter_state(limit, std::move(assumed));
  const Tokens excess =
      limit.ceil_tokens(assumed.spent - pool.get_meter_state().spent) - pool.get_leased_capacity();
  if (excess > Tokens()) pool.spend(excess);
}

void BucketTable::add_receipt(Bucket& bucket, const Receipt& receipt) {
  receipts_.put(bucket.id, bucket.shard, receipt);
  bucket.dirty = bucket.receipts_changed = true;
}

void BucketTable::erase_receipts(const ReceiptTable::ObsoleteReceipts& obsolete,
                                 ClockReading clock) {
  for (const auto& [adjustment, id] : obsolete) {
    BudgetState* budget_state = catalog_.find(id.budget);
    receipts_.erase(adjustment);
    if (budget_state == nullptr) continue;
    const Guard bucket = open_bucket(*budget_state, id, budget_state->get_shard(id.key), 0, clock);
    bucket->dirty = bucket->receipts_changed = true;
  }
}

void BucketTable::change_tier(Bucket& bucket, TierId tier) {
  TokenPool& pool = bucket.pool;
  // The pool of a preview already has the new limit.
  const Limit old_limit = bucket.budget_state->get_limit(bucket.id.key, bucket.tier);
  const Limit limit = bucket.budget_state->get_limit(bucket.id.key, tier);
  const Tokens assumed_before = old_limit.floor_tokens(get_assumed_state(bucket, old_limit).spent);
  bucket.tier = tier;
  pool.apply_limit_change(limit, false);
  bucket.dirty = true;
  // What a crash lost may have been spent under the new tier, in addition to all spending since.
  const Tokens assumed = limit.ceil_tokens(get_assumed_state(bucket, limit).spent);
  const Tokens excess = std::min(assumed - assumed_before, pool.get_available_tokens());
  if (excess > Tokens()) pool.spend(excess);
  initialize_as_empty(bucket);
}

void BucketTable::write_record_if_dirty(Bucket& bucket) {
  const TokenPool& pool = bucket.pool;
  const bool is_leased = pool.is_leased();
  const bool outdated = is_leased ? bucket.last_expiry > bucket.record_valid_until
                                  : bucket.record_valid_until != Time();
  if (!bucket.dirty && !outdated) return;
  const bool has_record = std::exchange(bucket.receipts_changed, false) || bucket.persisted;
  if (!needs_record(bucket)) {
    if (!has_record) return;
    // Keep only the receipts, so that later spending needs no write.
    const TokenPool unused(pool.get_limit(), pool.get_clock());
    write_record(bucket.id, bucket.shard, unused,
                 make_bucket_record(*bucket.budget_state, bucket.tier, unused), true);
    bucket.persisted = false;
    return;
  }
  bucket.dirty = false;
  bucket.write_ahead_tokens = is_leased ? pool.get_limit().capacity / kWriteAheadDivisor : Tokens();
  bucket.record_valid_until =
      is_leased ? std::max(bucket.last_expiry, bucket.get_time()) + kRecordValidityMargin : Time();
  BucketRecord record = make_bucket_record(*bucket.budget_state, bucket.tier, pool);
  record.write_ahead_tokens = pool.get_leased_capacity() + bucket.write_ahead_tokens;
  record.valid_until = bucket.record_valid_until;
  bucket.persisted = write_record(bucket.id, bucket.shard, pool, std::move(record), has_record);
}

bool BucketTable::write_record(const BucketId& id, std::uint32_t shard, const TokenPool& pool,
                               BucketRecord record, bool persisted) {
  record.receipts.assign_range(receipts_.find(id));
  if (pool.is_unused() && record.valid_until == Time() && record.receipts.empty()) {
    if (persisted) committer_.write_record(id, std::nullopt);
    return false;
  }
  apply_clock_offset(record, pool.get_limit().kind, shards_[shard].clock_offset);
  committer_.write_record(id, std::move(record));
  return true;
}

void BucketTable::close_bucket(Bucket& bucket) {
  write_record_if_dirty(bucket);
  const bool is_scratch = scratch_bucket_ && &bucket == &*scratch_bucket_;
  const bool is_active = !bucket.pool.get_leases().empty() || bucket.is_recalling();
  update_top_usage(*bucket.budget_state, bucket.id.key, bucket.pool, !is_scratch, is_active);
  const bool counts_as_key = is_active || !bucket.pool.is_unused();
  bucket.budget_state->key_count +=
      int{counts_as_key} - int{std::exchange(bucket.counted_as_key, counts_as_key)};
  if (bucket.in_idle_table && (is_active || !counts_as_key))
    idle_buckets_.erase(bucket.shard, bucket.id);
  bucket.in_idle_table = false;
  if (!is_active) {
    deactivate_bucket(bucket);
    if (!is_scratch) active_buckets_[bucket.id.budget].erase(BucketId(bucket.id));
  } else if (is_scratch) {
    auto moved = std::make_unique<Bucket>(std::move(bucket));
    ActiveBucketMap& active =
        active_buckets_.try_emplace(moved->id.budget, 0, BucketHash{seed_}).first->second;
    active[moved->id] = std::move(moved);
  }
}

void BucketTable::deactivate_bucket(Bucket& bucket) {
  if (!bucket.counted_as_key) {
    if (bucket.persisted && receipts_.find(bucket.id).empty())
      committer_.write_record(bucket.id, std::nullopt);
    return;
  }
  idle_buckets_.put(bucket.shard, bucket.id,
                    {bucket.pool.take_meter_state(), bucket.budget_state->get_generation(),
                     bucket.tier, bucket.persisted});
  schedule_sweep(bucket.get_time());
}

const Bucket* BucketTable::restore_bucket(const BucketId& id, BucketRecord record,
                                          ClockReading clock) {
  BudgetState* budget_state = catalog_.find(id.budget);
  if (budget_state == nullptr) {
    committer_.write_record(id, std::nullopt);
    return nullptr;
  }
  const std::uint32_t shard = budget_state->get_shard(id.key);
  apply_clock_offset(record, budget_state->get_budget().kind, -shards_[shard].clock_offset);
  for (const Receipt& receipt : record.receipts) receipts_.put(id, shard, receipt);
  idle_buckets_.put(shard, id, to_idle_bucket(*budget_state, id.key, record));
  ++budget_state->key_count;
  schedule_sweep(clock.now);
  if (record.valid_until == Time()) return nullptr;
  // Load as of the record's time, because the previous owner may have leased all refill since.
  const bool refills = get_traits(budget_state->get_budget().kind).has_refill_rate;
  const ClockReading past_clock =
      clock.with_time(refills ? record.at : std::min(record.valid_until, clock.now));
  Bucket& bucket = load_bucket(*budget_state, id, shard, 0, past_clock);
  bucket.pool.add_recovered_lease(record.write_ahead_tokens, record.valid_until);
  bucket.last_expiry = bucket.record_valid_until = record.valid_until;
  bucket.dirty = false;
  close_bucket(bucket);
  return load_active(id, past_clock);
}

std::vector<BucketId> BucketTable::list_active_buckets(const BudgetState* budget_state,
                                                       ShardSet shards) const {
  std::vector<BucketId> ids;
  const auto append_ids = [&](const ActiveBucketMap& buckets) {
    for (const auto& [id, bucket] : buckets) {
      if (shards.contains(bucket->shard)) ids.push_back(id);
    }
  };
  if (budget_state == nullptr) {
    for (const auto& [budget, buckets] : active_buckets_) append_ids(buckets);
  } else if (const auto found = active_buckets_.find(budget_state->id);
             found != active_buckets_.end()) {
    append_ids(found->second);
  }
  return ids;
}

void BucketTable::persist_shards(ShardSet shards, ClockReading clock) {
  const auto is_non_persistent = [this](BudgetId budget) {
    const BudgetState* budget_state = catalog_.find(budget);
    return budget_state != nullptr && !budget_state->persistent;
  };
  for (std::size_t partition = 0; partition < IdleBucketTable::kPartitionCount;)
    partition = persist_idle_buckets(partition, shards, is_non_persistent, clock);
  persist_buckets(list_active_buckets(nullptr, shards), clock);
}

std::size_t BucketTable::persist_idle_buckets(std::size_t partition, ShardSet shards,
                                              BudgetFilter filter, ClockReading clock) {
  std::vector<BucketId> ids;
  partition = list_idle_buckets(partition, shards, filter, ids);
  persist_buckets(ids, clock);
  return partition;
}

std::size_t BucketTable::list_idle_buckets(std::size_t partition, ShardSet shards,
                                           BudgetFilter filter, std::vector<BucketId>& ids) const {
  constexpr std::size_t kMaxVisited = 8192;
  constexpr std::size_t kMaxListed = 512;
  std::size_t visited_count = 0;
  for (; partition < IdleBucketTable::kPartitionCount && visited_count < kMaxVisited &&
         ids.size() < kMaxListed;
       ++partition) {
    if (!shards.contains(IdleBucketTable::get_shard(partition))) continue;
    idle_buckets_.for_each(partition, [&](PackedBucket::IdView id) {
      ++visited_count;
      if (filter(id.budget)) ids.push_back({id.budget, std::string(id.key)});
    });
  }
  return partition;
}

void BucketTable::persist_buckets(std::span<const BucketId> ids, ClockReading clock) {
  for (const BucketId& id : ids) {
    BudgetState& budget_state = *catalog_.find(id.budget);
    const bool was_forced = std::exchange(budget_state.force_persistence, true);
    open_bucket(budget_state, id, budget_state.get_shard(id.key), 0, clock)->dirty = true;
    budget_state.force_persistence = was_forced;
  }
}

void BucketTable::erase_shards(ShardSet shards) {
  const auto decrement_key_count = [&](BudgetId budget) {
    if (BudgetState* budget_state = catalog_.find(budget)) --budget_state->key_count;
  };
  for (const BucketId& id : list_active_buckets(nullptr, shards)) {
    decrement_key_count(id.budget);
    if (BudgetState* budget_state = catalog_.find(id.budget))
      budget_state->top_usage.update_active_key(id.key, {});
    active_buckets_[id.budget].erase(id);
  }
  for (const std::uint32_t shard : shards)
    idle_buckets_.clear(shard, [&](PackedBucket::IdView id) { decrement_key_count(id.budget); });
  receipts_.erase_shards(shards);
}

BucketTable::SweepAction BucketTable::sweep_bucket(std::uint32_t shard, PackedBucket::IdView id,
                                                   IdleBucket& idle, ClockReading clock) {
  BudgetState* budget_state = catalog_.find(id.budget);
  if (budget_state == nullptr) return SweepAction::kErase;
  const bool outdated = idle.generation != budget_state->get_generation();
  const TierId tier = idle.tier;
  const bool persisted = idle.persisted;
  TokenPool pool = activate_bucket(*budget_state, id.key, std::move(idle), clock);
  if (persisted && (outdated || pool.is_unused())) {
    write_record({id.budget, std::string(id.key)}, shard, pool,
                 make_bucket_record(*budget_state, tier, pool), true);
  }
  if (pool.is_unused()) {
    --budget_state->key_count;
    return SweepAction::kErase;
  }
  update_top_usage(*budget_state, id.key, pool);
  if (!outdated) return SweepAction::kKeep;
  idle = {pool.take_meter_state(), budget_state->get_generation(), tier, persisted};
  return SweepAction::kUpdate;
}

void BucketTable::restart_sweep(Generation swept, Time now) {
  swept_generation_ = std::min(swept_generation_, swept);
  next_partition_ = 0;
  schedule_sweep(now);
}

bool BucketTable::sweep(Generation generation, ClockReading clock) {
  constexpr std::size_t kMaxBucketsPerStep = 2000;
  constexpr std::size_t kMaxPartitionsPerStep = 16;
  if (clock.now < next_sweep_at_) return false;
  next_sweep_at_ = clock.now + kSweepInterval;
  if (committer_.is_backlogged() || committer_.is_failing()) return false;
  if (next_partition_ == 0) sweep_start_generation_ = generation;
  const auto callback = [&](PackedBucket::IdView id, IdleBucket& meter_state) {
    return sweep_bucket(IdleBucketTable::get_shard(next_partition_), id, meter_state, clock);
  };
  const std::size_t previous_size = idle_buckets_.size();
  std::size_t visited_count = 0;
  do {
    visited_count += idle_buckets_.sweep_partition(
        next_partition_, [this](BudgetId budget) { prefetch_budget(budget); }, callback);
    ++next_partition_;
  } while (visited_count < kMaxBucketsPerStep && next_partition_ % kMaxPartitionsPerStep != 0);
  // Only surviving buckets delay the sweep, so it keeps up with any rate of short-lived keys and
  // spends little time on long-lived ones.
  const auto kept_count =
      static_cast<std::int64_t>(visited_count - (previous_size - idle_buckets_.size()));
  if (visited_count >= kMaxBucketsPerStep) next_sweep_at_ = clock.now + 1ms + kept_count * 4us;
  if (next_partition_ < IdleBucketTable::kPartitionCount) return false;
  next_partition_ = 0;
  swept_generation_ = sweep_start_generation_;
  catalog_.decay_top_keys(clock.now);
  erase_receipts(receipts_.find_expired(clock.now, shards_.serving), clock);
  if (idle_buckets_.size() == 0 && sweep_start_generation_ == generation) next_sweep_at_ = kNever;
  // After a reboot the store's clock resumes from the last commit, so keep that commit recent.
  if (idle_buckets_.size() > 0 && clock.now >= next_heartbeat_at_) {
    committer_.request_commit();
    next_heartbeat_at_ = clock.now + kLeaseTtl;
  }
  return true;
}

}  // namespace allot::coordinator
