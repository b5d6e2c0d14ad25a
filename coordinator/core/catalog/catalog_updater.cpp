#include "coordinator/core/catalog/catalog_updater.h"

#include <algorithm>
#include <iterator>

namespace allot::coordinator {
namespace {

// Spending that a lower burst has clamped, or a higher rate has refilled, must not be refunded too.
bool is_limit_lowered(const Limit& from, const Limit& to) {
  return get_traits(to.kind).has_refill_rate &&
         (to.capacity < from.capacity || to.get_rate_per_second() < from.get_rate_per_second());
}

bool is_limit_lowered(const Budget& from, const Budget& to) {
  const auto is_lowered = [&](std::string_view tier) {
    return is_limit_lowered(resolve_limit(from, {}, "", tier), resolve_limit(to, {}, "", tier));
  };
  return is_lowered("") ||
         std::ranges::any_of(from.tiers, [&](auto& tier) { return is_lowered(tier.first); });
}

struct UpdatePlanner {
  void add_revision(const BudgetState* budget_state, Revision revision, bool reinitialize) {
    revision.generation = ++update.generation;
    revision.effective_at = update.clock;
    BudgetRecord record{.id = revision.generation};
    if (!reinitialize) record = {budget_state->id, budget_state->revisions};
    if (reinitialize && budget_state != nullptr)
      update.purged_budget_ids.push_back(budget_state->id);
    record.revisions.push_back(std::move(revision));
    update.budgets.push_back(std::move(record));
  }

  void operator()(PutBudget operation) {
    const BudgetState* budget_state = catalog.find(operation.budget.name);
    if (budget_state != nullptr && budget_state->get_budget() == operation.budget) return;
    const bool reinitialize = budget_state == nullptr ||
                              budget_state->get_budget().kind != operation.budget.kind ||
                              budget_state->get_budget().per_key != operation.budget.per_key;
    add_revision(budget_state,
                 {.budget = std::make_shared<const Budget>(std::move(operation.budget))},
                 reinitialize);
  }

  void operator()(const DeleteBudget& operation) {
    const BudgetState* budget_state = catalog.find(operation.name);
    if (budget_state == nullptr) return;
    ++update.generation;
    update.purged_budget_ids.push_back(budget_state->id);
    update.deleted_budgets.push_back(operation.name);
  }

  [[nodiscard]] bool is_noop(const OverrideDelta& operation) const {
    const BudgetState* budget_state = catalog.find(operation.budget);
    if (budget_state == nullptr) return false;
    const auto previous = budget_state->overrides.find(operation.key);
    return previous != budget_state->overrides.end() ? operation.limit_spec == previous->second
                                                     : !operation.limit_spec;
  }

  void operator()(OverrideDelta operation) {
    if (!is_noop(operation)) (*this)(OverrideUpdates{std::move(operation)});
  }

  void operator()(OverrideUpdates operations) {
    update.generation += operations.size();
    if (update.overrides.empty()) {
      update.overrides = std::move(operations);
    } else {
      std::ranges::move(operations, std::back_inserter(update.overrides));
    }
  }

  void operator()(const ResetBuckets& operation) {
    const BudgetState* budget_state = catalog.find(operation.budget);
    if (budget_state == nullptr) return;
    const bool per_key = budget_state->get_budget().per_key;
    if (operation.key || !per_key) {
      update.resets.push_back({budget_state->id, per_key ? operation.key.value_or("") : ""});
    } else {
      add_revision(budget_state, {.budget = budget_state->revisions.back().budget, .reset = true},
                   false);
    }
  }

  const Catalog& catalog;
  CatalogUpdate update;
};

}  // namespace

CatalogUpdater::CatalogUpdater(CoordinatorState& state, const Snapshot& snapshot)
    : state_(state),
      generation_(snapshot.generation),
      catalog_version_(snapshot.catalog_version != 0 ? snapshot.catalog_version
                                                     : compute_version(generation_)) {
  state.publisher.set_version(catalog_version_);
  for (const BudgetRecord& record : snapshot.budgets) state.catalog.put(record);
  for (const OverrideDelta& delta : snapshot.overrides) state.catalog.put(delta);
}

CatalogUpdate CatalogUpdater::plan_update(std::vector<CatalogOperation> operations, Time now) {
  UpdatePlanner planner{state_.catalog,
                        {.clock = state_.advance_time(now).now, .generation = generation_}};
  for (CatalogOperation& operation : operations) std::visit(planner, std::move(operation));
  CatalogUpdate& update = planner.update;
  update.catalog_version =
      update.generation == generation_ ? catalog_version_ : compute_version(update.generation);
  return std::move(update);
}

void CatalogUpdater::prepare_update(CatalogUpdate update, Time now) {
  state_.advance_time(now);
  pending_ = std::make_unique<PendingUpdate>(std::move(update));
  begin_preparation();
}

void CatalogUpdater::restart_preparation(Time now) {
  state_.advance_time(now);
  if (pending_ && !is_applying()) begin_preparation();
}

void CatalogUpdater::apply_update(bool is_replay, Time now) {
  state_.advance_time(now);
  if (pending_) begin_application(is_replay);
}

// Ignores the backlog of a failing store, so that the update reaches its commit and fails too.
bool CatalogUpdater::can_run_step() const {
  return (is_preparing() || is_applying()) &&
         (!state_.committer.is_backlogged() || state_.committer.is_failing());
}

void CatalogUpdater::run_step() {
  if (!can_run_step()) return;
  is_preparing() ? prepare_next_chunk() : apply_next_chunk({});
  if (is_in_stage(Stage::kApplied)) garbage_ = std::move(pending_);
}

bool CatalogUpdater::complete_commit(bool succeeded) {
  if (!std::exchange(commit_in_flight_, false) || !pending_) return false;
  if (succeeded) {
    begin_application(false);
  } else {
    clear_forced_persistence();
    pending_.reset();
  }
  return true;
}

void CatalogUpdater::begin_preparation() {
  pending_->stage = Stage::kPreparing;
  pending_->next_override_index = pending_->next_partition = 0;
  if (!state_.is_member) pending_->overrides_to_commit.reserve(pending_->overrides.size());
  for (const BudgetRecord& record : pending_->budgets) prepare_budget(record);
  prepare_next_chunk();
}

std::span<OverrideDelta> CatalogUpdater::take_next_overrides() {
  constexpr std::size_t kMaxOverridesPerStep = 1024;
  const std::size_t count =
      std::min(kMaxOverridesPerStep, pending_->overrides.size() - pending_->next_override_index);
  return std::span(pending_->overrides)
      .subspan(std::exchange(pending_->next_override_index, pending_->next_override_index + count),
               count);
}

void CatalogUpdater::prepare_next_chunk() {
  if (!pending_->budgets_to_persist.empty()) {
    const auto needs_persisting = [this](BudgetId id) {
      return pending_->budgets_to_persist.contains(id);
    };
    pending_->next_partition = state_.buckets.persist_idle_buckets(
        pending_->next_partition, state_.shards.serving, needs_persisting, state_.clock);
    if (pending_->next_partition < IdleBucketTable::kPartitionCount) return;
    pending_->budgets_to_persist.clear();
  }
  for (const OverrideDelta& delta : take_next_overrides()) {
    prepare_override(delta);
    if (!state_.is_member) pending_->overrides_to_commit.push_back(delta);
  }
  if (pending_->next_override_index == pending_->overrides.size())
    pending_->stage = Stage::kPrepared;
}

void CatalogUpdater::force_persistence(BudgetState& budget_state) {
  if (pending_->forced_budget_ids.empty() || pending_->forced_budget_ids.back() != budget_state.id)
    pending_->forced_budget_ids.push_back(budget_state.id);
  budget_state.force_persistence = true;
}

// Once a budget is persistent, a missing record means a full bucket, so write its buckets first.
void CatalogUpdater::prepare_budget(const BudgetRecord& record) {
  BudgetState* budget_state = state_.catalog.find(record.id);
  if (budget_state == nullptr || budget_state->persistent) return;
  const Budget& budget = *record.revisions.back().budget;
  // An override inherits the budget's period, so it may become persistent on its own.
  if (!requires_persistence(budget) &&
      (budget_state->overrides.empty() || budget_state->get_budget().period == budget.period))
    return;
  force_persistence(*budget_state);
  state_.buckets.persist_buckets(
      state_.buckets.list_active_buckets(budget_state, state_.shards.serving), state_.clock);
  if (!budget_state->get_budget().per_key) return persist_bucket(*budget_state, "");
  if (budget_state->key_count > 0) pending_->budgets_to_persist.insert(budget_state->id);
}

// A record is read under the override that is stored with it, so the record must be current.
void CatalogUpdater::prepare_override(const OverrideDelta& delta) {
  BudgetState* budget_state = state_.catalog.find(delta.budget);
  if (budget_state == nullptr) return;
  force_persistence(*budget_state);
  persist_bucket(*budget_state, delta.key);
}

void CatalogUpdater::persist_bucket(BudgetState& budget_state, const std::string& key) {
  if (const auto bucket = state_.buckets.open_if_served(budget_state, key, state_.clock))
    bucket->dirty = true;
}

void CatalogUpdater::add_to_batch(WriteBatch& batch) {
  commit_in_flight_ = needs_commit();
  batch.generation = commit_in_flight_ ? pending_->generation : generation_;
  batch.catalog_version = commit_in_flight_ ? pending_->catalog_version : catalog_version_;
  if (!commit_in_flight_) return;
  for (const BucketId& id : pending_->resets) {
    // A concurrency bucket's record counts tickets, which a reset does not affect.
    if (!get_traits(state_.catalog.find(id.budget)->get_budget().kind).uses_permits)
      batch.bucket_records.emplace_back(id, std::nullopt);
  }
  batch.purged_budget_ids = pending_->purged_budget_ids;
  batch.deleted_budgets = pending_->deleted_budgets;
  batch.budgets = pending_->budgets;
  batch.overrides = std::move(pending_->overrides_to_commit);
}

void CatalogUpdater::begin_application(bool is_replay) {
  generation_ = pending_->generation;
  catalog_version_ = pending_->catalog_version;
  std::vector<CatalogDelta> deltas;
  deltas.reserve(pending_->deleted_budgets.size() + pending_->budgets.size() +
                 pending_->overrides.size() + pending_->resets.size());
  for (const std::string& name : pending_->deleted_budgets) {
    const BudgetState& budget_state = *state_.catalog.find(name);
    state_.lease_manager.erase_budget(budget_state, state_.clock);
    pending_->extracted_budgets.push_back(state_.catalog.extract(budget_state));
    deltas.emplace_back(BudgetDelta{.name = name});
  }
  for (const BudgetRecord& record : pending_->budgets) {
    BudgetState& budget_state = apply_budget(record, is_replay);
    // A new budget's keys may be used before their committed overrides are applied.
    if (!pending_->overrides.empty()) force_persistence(budget_state);
    deltas.emplace_back(make_budget_update(budget_state));
  }
  // The delta makes the agents stop denying immediately.
  for (const BucketId& id : pending_->resets)
    deltas.emplace_back(make_budget_update(reset_bucket(id)));
  state_.buckets.schedule_sweep(state_.clock.now);
  pending_->stage = Stage::kApplying;
  pending_->next_override_index = 0;
  apply_next_chunk(std::move(deltas));
  broadcast_local_resets();
  if (is_in_stage(Stage::kApplied)) garbage_ = std::move(pending_);
}

void CatalogUpdater::apply_next_chunk(std::vector<CatalogDelta> deltas) {
  for (OverrideDelta& delta : take_next_overrides()) {
    apply_override(delta);
    deltas.emplace_back(std::move(delta));
  }
  // Each step has its own version, so an agent that misses one is sent the full catalog.
  const std::size_t remaining_count = pending_->overrides.size() - pending_->next_override_index;
  state_.publisher.set_version(pending_->catalog_version ^ (remaining_count << 32U));
  state_.publisher.broadcast(std::move(deltas));
  if (remaining_count > 0) return;
  pending_->stage = Stage::kApplied;
  clear_forced_persistence();
}

BudgetState& CatalogUpdater::apply_budget(BudgetRecord record, bool is_replay) {
  Revision revision = record.revisions.back();
  if (!is_replay) revision.effective_at = state_.clock.now;
  const BudgetState* previous = state_.catalog.find(revision.budget->name);
  if (previous != nullptr && previous->id != record.id)
    state_.lease_manager.erase_budget(*previous, state_.clock);
  // Keep the local `effective_at` of the earlier revisions, which differs between coordinators.
  record.revisions = previous != nullptr && previous->id == record.id ? previous->revisions
                                                                      : std::vector<Revision>();
  record.revisions.push_back(revision);
  const bool lowered =
      previous != nullptr && is_limit_lowered(previous->get_budget(), *revision.budget);
  BudgetState& budget_state = state_.catalog.put(record);
  if (revision.reset || lowered) budget_state.record_reset(std::nullopt, state_.clock.now);
  for (const BucketId& id :
       state_.buckets.list_active_buckets(&budget_state, ShardSet::make_full())) {
    const auto bucket = state_.buckets.open_if_active(id, state_.clock);
    bucket->pool.apply_limit_change(budget_state.get_limit(id.key, bucket->tier), true);
    bucket->dirty = true;
    bucket->depleted = false;
    if (revision.reset) state_.lease_manager.reset_bucket(*bucket);
  }
  return budget_state;
}

void CatalogUpdater::apply_override(const OverrideDelta& delta) {
  BudgetState* budget_state = state_.catalog.find(delta.budget);
  if (budget_state == nullptr) return;
  const auto bucket = state_.buckets.open_if_served(*budget_state, delta.key, state_.clock);
  const TierId tier = bucket ? bucket->tier : 0;
  const Limit previous_limit = budget_state->get_limit(delta.key, tier);
  state_.catalog.put(delta);
  const Limit limit = budget_state->get_limit(delta.key, tier);
  if (is_limit_lowered(previous_limit, limit))
    budget_state->record_reset(delta.key, state_.clock.now);
  if (!bucket) return;
  bucket->pool.apply_limit_change(limit, true);
  bucket->dirty = true;
}

const BudgetState& CatalogUpdater::reset_bucket(const BucketId& id) {
  BudgetState& budget_state = *state_.catalog.find(id.budget);
  budget_state.record_reset(id.key, state_.clock.now);
  if (const auto bucket = state_.buckets.open_if_served(budget_state, id.key, state_.clock))
    state_.lease_manager.reset_bucket(*bucket);
  return budget_state;
}

void CatalogUpdater::broadcast_local_resets() const {
  std::vector<BucketId> buckets = pending_->resets;
  for (const BudgetRecord& record : pending_->budgets) {
    if (record.revisions.back().reset) buckets.push_back({record.id});
  }
  for (const BucketId& id : buckets) {
    if (state_.catalog.find(id.budget)->get_budget().enforcement == Enforcement::kLocal)
      state_.publisher.broadcast(Recall{.bucket = id, .reset = true});
  }
}

void CatalogUpdater::clear_forced_persistence() {
  for (const BudgetId id : pending_->forced_budget_ids) {
    if (BudgetState* budget_state = state_.catalog.find(id))
      budget_state->force_persistence = false;
  }
}

}  // namespace allot::coordinator
