#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include <atomic>
#include <deque>
#include <mutex>
#include <shared_mutex>

#include "coordinator/core/records.h"

namespace allot::coordinator::etcd {

// Maps budget ids to the metadata needed to store their bucket records. Thread-safe.
class BudgetIndex {
 public:
  struct BudgetMetadata {
    std::uint64_t shard_seed = 0;
    Kind kind{};
  };

  // Holds a shared lock on the index.
  class ReadView {
   public:
    explicit ReadView(const BudgetIndex& index) : index_(index), lock_(index.mutex_) {}

    // Returns std::nullopt if the budget is dropped or not yet known.
    [[nodiscard]] std::optional<const BudgetMetadata&> find(BudgetId id) const {
      const auto found = index_.budgets_.find(id);
      if (found == index_.budgets_.end()) return std::nullopt;
      return found->second;
    }
    // Returns whether an update that all shards have prepared dropped the budget.
    [[nodiscard]] bool is_dropped(BudgetId id) const {
      return id <= index_.max_generation_ && !index_.budgets_.contains(id);
    }

   private:
    const BudgetIndex& index_;
    std::shared_lock<std::shared_mutex> lock_;
  };

  // All shards must have prepared `full_catalog`.
  explicit BudgetIndex(const CatalogUpdate& full_catalog) { add_budgets(full_catalog); }

  // Ignores `update` unless it has the next log index.
  void apply_update(const CatalogUpdate& update) {
    const std::lock_guard lock(mutex_);
    if (update.log_index == log_index_ + 1) add_budgets(update);
  }
  // Drops the budgets that updates up to `log_index` have purged.
  void set_prepared_index(CatalogLogIndex log_index) {
    {
      // Nearly every call returns here, and so does not wait for ReadViews.
      const std::shared_lock lock(mutex_);
      if (pending_drops_.empty() || pending_drops_.front().first > log_index) return;
    }
    const std::lock_guard lock(mutex_);
    for (; !pending_drops_.empty() && pending_drops_.front().first <= log_index;
         pending_drops_.pop_front()) {
      for (const BudgetId id : pending_drops_.front().second) budgets_.erase(id);
      ++drop_version_;
    }
  }
  // Increases whenever more budgets are dropped.
  [[nodiscard]] std::uint64_t get_drop_version() const { return drop_version_; }

 private:
  void add_budgets(const CatalogUpdate& update) {
    log_index_ = update.log_index;
    max_generation_ = update.generation;
    for (const BudgetRecord& record : update.budgets) {
      const Budget& budget = *record.revisions.back().budget;
      budgets_[record.id] = {compute_shard_seed(budget.name), budget.kind};
    }
    if (!update.purged_budget_ids.empty())
      pending_drops_.emplace_back(log_index_, update.purged_budget_ids);
  }

  mutable std::shared_mutex mutex_;
  boost::unordered_flat_map<BudgetId, BudgetMetadata> budgets_;
  std::deque<std::pair<CatalogLogIndex, std::vector<BudgetId>>> pending_drops_;
  CatalogLogIndex log_index_ = 0;
  Generation max_generation_ = 0;  // An upper bound on the budget ids so far.
  std::atomic<std::uint64_t> drop_version_ = 0;
};

}  // namespace allot::coordinator::etcd
