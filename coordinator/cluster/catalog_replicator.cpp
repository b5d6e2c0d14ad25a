#include "coordinator/cluster/catalog_replicator.h"

#include <algorithm>

#include "coordinator/core/catalog/catalog_updater.h"

namespace allot::coordinator {
namespace {

// Returns nullopt while no member serves `shard`.
std::optional<Epoch> get_serving_epoch(const ClusterState& state, std::uint32_t shard) {
  const auto [assignment, owned] = find_shard(state, shard);
  return is_served(state, assignment) ? std::optional(owned.epoch) : std::nullopt;
}

}  // namespace

void CatalogReplicator::enqueue_updates(std::vector<CatalogUpdate> updates) {
  for (CatalogUpdate& update : updates) pending_updates_.push_back(std::move(update));
}

void CatalogReplicator::apply_updates(const ClusterState& state, bool is_replay, Time now) {
  // Stop at the local update, so that its reply shows the catalog as that update left it.
  while (!local_update_ || applied_index_ < local_update_->log_index) {
    if (started_index_ == applied_index_) {
      if (pending_updates_.empty()) return;
      started_index_ = pending_updates_.front().log_index;
      updater_.prepare_update(std::move(pending_updates_.front()), now);
      pending_updates_.pop_front();
    }
    if (updater_.is_preparing() || get_min_prepared_index(state) < started_index_) return;
    if (!std::exchange(applying_, true)) updater_.apply_update(is_replay, now);
    if (updater_.is_applying()) return;
    applying_ = false;
    applied_index_ = started_index_;
  }
}

CatalogProgress CatalogReplicator::get_progress() const {
  return {updater_.is_preparing() ? applied_index_ : started_index_, applied_index_,
          updater_.get_swept_generation()};
}

bool CatalogReplicator::can_propose(const ClusterState& state) const {
  return !local_update_ && pending_updates_.empty() && started_index_ == applied_index_ &&
         applied_index_ >= conflict_index_ && get_min_applied_index(state) >= applied_index_;
}

CatalogUpdate CatalogReplicator::propose_update(std::vector<CatalogOperation> operations,
                                                const ClusterState& state, Duration clock_offset,
                                                Time now) {
  LocalUpdate& local = local_update_.emplace(LocalUpdate{applied_index_ + 1});
  for (const CatalogOperation& operation : operations) {
    const auto* reset = std::get_if<ResetBuckets>(&operation);
    const BudgetState* budget_state =
        reset != nullptr ? core_.get_catalog().find(reset->budget) : nullptr;
    if (budget_state == nullptr || (budget_state->get_budget().per_key && !reset->key)) continue;
    const std::uint32_t shard =
        budget_state->get_shard(budget_state->get_budget().per_key ? reset->key.value_or("") : "");
    local.reset_owners.emplace_back(shard, get_serving_epoch(state, shard));
  }
  CatalogUpdate update = updater_.plan_update(std::move(operations), now);
  update.log_index = local.log_index;
  for (BudgetRecord& record : update.budgets) {
    for (Revision& revision : record.revisions) revision.effective_at += clock_offset;
  }
  return update;
}

void CatalogReplicator::handle_write_result(WriteResult result) {
  if (!local_update_) return;
  if (result.kind == WriteResult::Kind::kConflict) conflict_index_ = local_update_->log_index;
  local_update_->write_result = std::move(result);
}

std::optional<WriteResult> CatalogReplicator::take_result(const ClusterState& state) {
  if (!local_update_ || !local_update_->write_result) return std::nullopt;
  WriteResult result = *local_update_->write_result;
  if (result.kind == WriteResult::Kind::kCommitted) {
    if (std::min(applied_index_, get_min_applied_index(state)) < local_update_->log_index)
      return std::nullopt;
    for (const auto& [shard, epoch] : local_update_->reset_owners) {
      if (!epoch || epoch != get_serving_epoch(state, shard))
        result = {WriteResult::Kind::kUnknown, "the bucket moved to another coordinator meanwhile"};
    }
  }
  local_update_.reset();
  return result;
}

}  // namespace allot::coordinator
