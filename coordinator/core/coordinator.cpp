#include "coordinator/core/coordinator.h"

#include <algorithm>

#include "coordinator/core/catalog/catalog_updater.h"
#include "coordinator/core/shard_migrator.h"

namespace allot::coordinator {

struct Coordinator::Impl : CoordinatorState {
  Impl(const Snapshot& snapshot, std::uint64_t random_seed, ClockReading start, Role role)
      : CoordinatorState{random_seed, role == Role::kMember, snapshot.identity.id, start},
        updater(*this, snapshot) {}

  CatalogUpdater updater;
  ShardMigrator migrator{*this};
  bool stopped = false;
  bool clean_shutdown = false;
};

Coordinator::Coordinator(const Snapshot& snapshot, std::uint64_t seed, ClockReading clock,
                         Role role)
    : impl_(std::in_place, snapshot, seed, clock, role) {
  impl_->buckets.schedule_sweep(clock.now);
  if (role == Role::kMember) {
    impl_->shards.deadline = clock.now;
  } else {
    impl_->migrator.start_standalone(snapshot);
  }
}

Coordinator::~Coordinator() = default;

void Coordinator::restore_bucket(const BucketId& bucket, const BucketRecord& record) {
  if (const Bucket* recovered = impl_->buckets.restore_bucket(bucket, record, impl_->clock))
    impl_->lease_manager.recover_leases(*recovered);
}

void Coordinator::set_wall_clock(ClockReading clock) {
  impl_->clock.wall_offset = clock.wall_offset;
}

void Coordinator::handle_frame(LinkId link, const AgentFrame& frame, Time now) {
  impl_->advance_time(now);
  impl_->sessions.handle_frame(link, frame);
  impl_->lease_manager.update_takeover(impl_->clock);
}

void Coordinator::handle_disconnect(LinkId link) { impl_->sessions.handle_disconnect(link); }

void Coordinator::flush_frames(std::function_ref<void(LinkId, const CoordinatorFrame&)> send) {
  impl_->sessions.flush_frames(send);
}

Time Coordinator::get_deadline() const {
  if (impl_->updater.can_run_step()) return impl_->clock.now;
  return std::min({impl_->lease_manager.get_deadline(), impl_->registry.get_deadline(),
                   impl_->buckets.get_deadline(), impl_->committer.get_deadline(),
                   impl_->sessions.get_deadline()});
}

void Coordinator::tick(Time now) {
  if (impl_->buckets.sweep(impl_->updater.get_generation(), impl_->advance_time(now)) &&
      !impl_->is_member)
    impl_->catalog.erase_revisions(impl_->buckets.get_swept_generation());
  impl_->updater.run_step();
}

std::optional<WriteBatch> Coordinator::take_write_batch(Time now) {
  // A stopping coordinator does not wait for a failing store.
  if (impl_->stopped && impl_->committer.is_failing()) return std::nullopt;
  std::optional<WriteBatch> batch = impl_->committer.take_write_batch(
      std::max(now, impl_->clock.now), impl_->updater.needs_commit());
  if (!batch) return batch;
  batch->clean_shutdown = impl_->clean_shutdown;
  impl_->updater.add_to_batch(*batch);
  return batch;
}

bool Coordinator::complete_commit(bool succeeded, Time now) {
  if (!impl_->stopped) impl_->advance_time(now);
  impl_->registry.mark_persisted(
      impl_->committer.complete_commit(succeeded, std::max(now, impl_->clock.now)));
  return impl_->updater.complete_commit(succeeded);
}

void Coordinator::propose_update(std::vector<CatalogOperation> operations, Time now) {
  impl_->updater.prepare_update(impl_->updater.plan_update(std::move(operations), now), now);
}

bool Coordinator::is_preparing() const { return impl_->updater.is_preparing(); }

bool Coordinator::is_applying() const { return impl_->updater.is_applying(); }

std::shared_ptr<void> Coordinator::take_garbage() { return impl_->updater.take_garbage(); }

std::uint64_t Coordinator::get_catalog_version() const {
  return impl_->updater.get_catalog_version();
}

void Coordinator::drain_shards(ShardSet shards, Time now) {
  impl_->lease_manager.drain_shards(shards, impl_->advance_time(now));
}

bool Coordinator::is_drained(ShardSet shards) {
  return impl_->lease_manager.is_drained(shards, impl_->clock);
}

void Coordinator::stop(Time now) {
  impl_->advance_time(now);
  const HandoverState handover = impl_->migrator.get_handover_state(ShardSet::make_full());
  impl_->clean_shutdown = !handover.state_lost && !handover.has_leases;
  if (impl_->clean_shutdown) impl_->buckets.persist_shards(ShardSet::make_full(), impl_->clock);
  impl_->stopped = true;
  impl_->committer.request_commit();
}

bool Coordinator::is_serving() const {
  return !impl_->shards.taking_over && impl_->clock.now < impl_->shards.deadline;
}

ShardSet Coordinator::get_shards() const { return impl_->shards.serving; }

bool Coordinator::is_store_failing() const { return impl_->committer.is_failing(); }

const Catalog& Coordinator::get_catalog() const { return impl_->catalog; }

std::vector<AgentStatus> Coordinator::get_agents(Time now) const {
  std::vector<AgentStatus> agents;
  for (const auto& [incarnation, agent] : impl_->registry.get_agents()) {
    const Time received_at =
        agent.record.lost_at ? *agent.record.lost_at - kLeaseTtl : agent.last_received_at;
    agents.push_back({incarnation, agent.record.name, agent.record.version, agent.link != 0,
                      get_remaining_time(now, received_at)});
  }
  std::ranges::stable_sort(agents, {}, &AgentStatus::name);
  return agents;
}

CoordinatorTotals Coordinator::get_totals() const {
  const AgentRegistry& registry = impl_->registry;
  CoordinatorTotals totals{
      .agent_count = registry.get_connected_count(),
      .lost_agent_count = registry.get_agents().size() - registry.get_connected_count(),
      .lease_request_count = impl_->lease_manager.get_request_count(),
      .recall_count = impl_->lease_manager.get_recall_count()};
  for (const auto& [name, budget_state] : impl_->catalog.get_budgets())
    totals.key_count += budget_state.key_count;
  return totals;
}

DroppedSpending Coordinator::take_dropped_spending() {
  return impl_->lease_manager.take_dropped_spending();
}

Usage Coordinator::get_usage(const BudgetState& budget_state, std::string_view key,
                             std::optional<std::string_view> tier, Time now) {
  const ClockReading clock = impl_->advance_time(now);
  const Bucket& bucket =
      impl_->buckets.get_bucket(*impl_->catalog.find(budget_state.id), key, clock);
  Usage usage{.key = bucket.id.key,
              .tier = std::string(tier.value_or(budget_state.tiers.get_name(bucket.tier)))};
  usage.limit =
      resolve_limit(budget_state.get_budget(), budget_state.overrides, usage.key, usage.tier);
  TokenPool pool = bucket.pool;
  if (usage.limit.unlimited) usage.limit.tokens = usage.limit.capacity = kMaxTokens;
  pool.apply_limit_change(usage.limit, false);
  usage.leased = pool.get_fleet_tokens() - pool.get_available_tokens();
  usage.used = usage.limit.capacity - pool.get_fleet_tokens();
  usage.remaining = std::max(Tokens(), pool.get_fleet_tokens());
  const Tokens spent_on_lease = pool.get_leased_capacity() - usage.leased;
  usage.time_to_full = pool.compute_refill_time(usage.limit.capacity, spent_on_lease);
  usage.retry_after = pool.compute_refill_time(Tokens(1), spent_on_lease);
  for (const auto& [holder, lease] : pool.get_leases()) {
    if (!lease.is_active()) continue;
    const AgentState* agent = impl_->registry.find(holder);
    usage.holders.push_back({agent == nullptr ? "" : agent->record.name, lease.capacity,
                             lease.unspent_tokens,
                             usage.limit.get_rate_per_second() * lease.accounted_rate.to_double() /
                                 kFullRate.to_double(),
                             lease.demand, get_remaining_time(lease.expires_at, clock.now),
                             get_remaining_time(clock.now, lease.last_received_at)});
  }
  std::ranges::sort(usage.holders, {}, &Usage::Holder::agent);
  return usage;
}

std::vector<Usage> Coordinator::get_top_usage(const BudgetState& budget_state, Time now) {
  std::vector<Usage> keys;
  for (const std::string& key : budget_state.top_usage.get_keys()) {
    if (!get_shards().contains(budget_state.get_shard(key))) continue;
    Usage found = get_usage(budget_state, key, std::nullopt, now);
    if (found.used) keys.push_back(std::move(found));
  }
  std::ranges::stable_sort(keys, std::greater(), &Usage::used);
  keys.resize(std::min(keys.size(), TopKeys::kMaxSize));
  return keys;
}

std::vector<BucketId> Coordinator::list_active_buckets(const BudgetState& budget_state) const {
  return impl_->buckets.list_active_buckets(&budget_state, get_shards());
}

std::optional<std::size_t> Coordinator::list_idle_buckets(std::size_t cursor,
                                                          std::function_ref<bool(BudgetId)> filter,
                                                          std::vector<BucketId>& ids) const {
  const std::size_t next = impl_->buckets.list_idle_buckets(cursor, get_shards(), filter, ids);
  return next < IdleBucketTable::kPartitionCount ? std::optional(next) : std::nullopt;
}

void Coordinator::set_ownership_deadline(Time deadline, Time now) {
  impl_->advance_time(now);
  impl_->shards.deadline = deadline;
}

CatalogUpdater& Coordinator::get_updater() { return impl_->updater; }

ShardMigrator& Coordinator::get_migrator() { return impl_->migrator; }

}  // namespace allot::coordinator
