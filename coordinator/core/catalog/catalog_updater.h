#pragma once

#include <boost/unordered/unordered_flat_set.hpp>

#include "coordinator/core/coordinator_state.h"

namespace allot::coordinator {

// Plans, prepares and applies catalog updates, one at a time. Preparing and applying both run in
// steps of a few buckets or overrides, so that requests are answered in between. Not thread-safe.
class CatalogUpdater {
 public:
  // Loads the catalog of `snapshot` into `state`.
  CatalogUpdater(CoordinatorState& state, const Snapshot& snapshot);

  // Returns the update for `operations`, without no-ops and with no `log_index`.
  CatalogUpdate plan_update(std::vector<CatalogOperation> operations, Time now);
  // Starts to write the bucket records that must be committed before `update` takes effect.
  void prepare_update(CatalogUpdate update, Time now);
  // Prepares the pending update again, to include shards acquired since.
  void restart_preparation(Time now);
  // Starts to apply and publish the prepared update. With `is_replay`, its revisions keep their
  // `effective_at`, at which the other members applied them; otherwise they take effect at `now`.
  void apply_update(bool is_replay, Time now);
  [[nodiscard]] bool can_run_step() const;
  void run_step();

  // Whether a standalone coordinator has a prepared update to commit.
  [[nodiscard]] bool needs_commit() const {
    return !state_.is_member && is_in_stage(Stage::kPrepared);
  }
  // Sets the generation and version of `batch`, and adds the update if needs_commit().
  void add_to_batch(WriteBatch& batch);
  // Applies or drops the update, if the last batch held it. Returns whether it did.
  bool complete_commit(bool succeeded);

  [[nodiscard]] bool is_preparing() const { return is_in_stage(Stage::kPreparing); }
  [[nodiscard]] bool is_applying() const { return is_in_stage(Stage::kApplying); }
  [[nodiscard]] Generation get_generation() const { return generation_; }
  [[nodiscard]] std::uint64_t get_catalog_version() const { return catalog_version_; }
  [[nodiscard]] Generation get_swept_generation() const {
    return state_.buckets.get_swept_generation();
  }
  // `swept` is the minimum get_swept_generation() of all coordinators.
  void erase_revisions(Generation swept) { state_.catalog.erase_revisions(swept); }
  std::shared_ptr<void> take_garbage() { return std::move(garbage_); }

 private:
  enum class Stage : std::uint8_t { kPreparing, kPrepared, kApplying, kApplied };
  struct PendingUpdate : CatalogUpdate {
    Stage stage = Stage::kPreparing;
    std::size_t next_override_index = 0;  // In this stage.
    std::vector<OverrideDelta> overrides_to_commit;
    std::vector<Catalog::BudgetMap::node_type> extracted_budgets;  // Freed with the garbage.
    std::vector<BudgetId> forced_budget_ids;
    // Budgets whose idle buckets are still to be written, starting at `next_partition`.
    boost::unordered_flat_set<BudgetId> budgets_to_persist;
    std::size_t next_partition = 0;
  };

  [[nodiscard]] bool is_in_stage(Stage stage) const { return pending_ && pending_->stage == stage; }
  // Unique even if a store is copied or restored, because no two processes share a seed.
  [[nodiscard]] std::uint64_t compute_version(Generation generation) const {
    return (state_.seed + 2 * generation) | 1U;
  }
  void begin_preparation();
  void begin_application(bool is_replay);
  void clear_forced_persistence();
  void prepare_budget(const BudgetRecord& record);
  void prepare_override(const OverrideDelta& delta);
  void persist_bucket(BudgetState& budget_state, const std::string& key);
  void force_persistence(BudgetState& budget_state);
  std::span<OverrideDelta> take_next_overrides();
  void prepare_next_chunk();
  void apply_next_chunk(std::vector<CatalogDelta> deltas);
  BudgetState& apply_budget(BudgetRecord record, bool is_replay);
  void apply_override(const OverrideDelta& delta);
  const BudgetState& reset_bucket(const BucketId& id);
  // Only the agents can reset a local budget.
  void broadcast_local_resets() const;

  CoordinatorState& state_;
  Generation generation_;
  std::uint64_t catalog_version_;
  std::unique_ptr<PendingUpdate> pending_;
  std::unique_ptr<PendingUpdate> garbage_;
  bool commit_in_flight_ = false;
};

}  // namespace allot::coordinator
