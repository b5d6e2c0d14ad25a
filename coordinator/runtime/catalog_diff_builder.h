#pragma once

#include "common/budget/budgets_file.h"
#include "coordinator/core/catalog/catalog.h"

namespace allot::coordinator {

// A file may discard a bucket's usage without `force` if its period, and the time to refill a token
// bucket's burst, are both shorter than this.
inline constexpr Duration kMinProtectedPeriod = std::chrono::hours(1);
// Raising a token bucket's rate by more than this factor counts as discarding its usage.
inline constexpr int kMaxRefillSpeedup = 100;

// The changes that make one budget of the catalog match its definition.
struct BudgetDiff {
  static constexpr std::size_t kMaxListedOverrides = 20;

  std::string name;
  std::shared_ptr<const Budget> before;        // Null if the budget is created.
  const Budget* after = nullptr;               // Null if the budget is deleted.
  const Overrides* after_overrides = nullptr;  // Null if the budget is deleted.
  std::size_t put_override_count = 0;          // New or changed.
  std::size_t new_override_count = 0;
  std::size_t deleted_override_count = 0;
  // The first kMaxListedOverrides changes, as indexes into get_override_updates().
  std::vector<std::size_t> listed_override_indexes;
  // If false, describe_discard() returns nullopt for every bucket of the budget.
  bool may_discard_usage = false;

  [[nodiscard]] bool is_budget_unchanged() const {
    return before && after != nullptr && *before == *after;
  }
  [[nodiscard]] bool empty() const {
    return is_budget_unchanged() && listed_override_indexes.empty();
  }
};

// Compares budget definitions with a catalog incrementally, to bound each pause of the loop. The
// definitions must outlive it. Not thread-safe.
class CatalogDiffBuilder {
 public:
  // `prune` also deletes the budgets that have no definition, and the overrides from a file that
  // their budget's definition lacks.
  explicit CatalogDiffBuilder(const std::vector<BudgetDefinition>& definitions, bool prune = false)
      : definitions_(definitions), prune_(prune) {}

  // Returns true once all definitions are compared. `catalog` must not change between calls.
  bool advance(const Catalog& catalog);

  [[nodiscard]] const std::vector<BudgetDiff>& get_diffs() const { return diffs_; }
  [[nodiscard]] const OverrideUpdates& get_override_updates() const { return override_updates_; }
  // Counts the overrides of unknown source that equal their definition. With `prune` they get the
  // source kFile, which is not reported as a change.
  [[nodiscard]] std::size_t get_adopted_count() const { return adopted_count_; }
  // Describes the change in `diff` that would discard the usage of the bucket with this `key` and
  // `tier`. Returns nullopt if its usage is kept, or expires within kMinProtectedPeriod.
  [[nodiscard]] std::optional<std::string> describe_discard(const BudgetDiff& diff,
                                                            const BudgetState& budget_state,
                                                            std::string_view key,
                                                            std::string_view tier) const;
  // May be called only once.
  std::vector<CatalogOperation> take_operations();

 private:
  void reserve_overrides(const Catalog& catalog);
  void begin_definition(const BudgetDefinition& definition, const BudgetState* budget_state);
  // Each decrements `remaining_work`, and returns whether it has finished the current definition.
  bool compare_overrides(const BudgetState* budget_state, int& remaining_work);
  bool prune_overrides(const BudgetState* budget_state, int& remaining_work);
  void compare_override(const Overrides::value_type& defined, const BudgetState* budget_state);
  // `before` and `after` are null where the key has no override.
  void record_override(const std::string& key, const LimitSpec* before, const LimitSpec* after);
  void prune_budgets(const Catalog& catalog);

  const std::vector<BudgetDefinition>& definitions_;
  bool prune_;
  bool finished_ = false;
  std::size_t definition_index_ = 0;
  // The next override to compare. Set only while a definition is partly compared.
  std::optional<Overrides::const_iterator> next_defined_;
  std::string next_stored_key_;
  std::vector<BudgetDiff> diffs_;
  OverrideUpdates override_updates_;
  std::size_t adopted_count_ = 0;
};

}  // namespace allot::coordinator
