#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include <map>
#include <variant>

#include "coordinator/core/records.h"
#include "coordinator/core/status.h"

namespace allot::coordinator {

// The kMaxSize keys with the highest counts. The lower key wins a tie, so the order of updates does
// not matter. Not thread-safe.
class TopKeys {
 public:
  static constexpr std::size_t kMaxSize = 20;
  struct KeyCount {
    std::string key;
    Tokens count;
  };

  // Sets the count of `key`, unless `count` is too low to be listed. Usually costs one comparison.
  void update_key(std::string_view key, Tokens count) {
    if (can_insert(key, count)) overwrite_key(key, count);
  }
  // Sets the count of `key`, even if it has decreased. A `count` of 0 erases `key`.
  void overwrite_key(std::string_view key, Tokens count);
  // Adds `amount` to `key`. An unlisted key decrements the lowest count until it can replace it.
  void increment_key(std::string_view key, Tokens amount);
  // Halves every count.
  void decay_counts();
  // In descending order of count.
  [[nodiscard]] const std::vector<KeyCount>& get_keys() const { return keys_; }

 private:
  [[nodiscard]] bool can_insert(std::string_view key, Tokens count) const;

  std::vector<KeyCount> keys_;
};

// Candidates for one budget's most-used keys, so that no query has to scan every key. Buckets
// refill, so counts from different sweeps are never compared. Not thread-safe.
class TopUsageCandidates {
 public:
  // Each sweep calls this for every idle bucket.
  void update_idle_key(std::string_view key, Tokens used) { current_sweep_.update_key(key, used); }
  // Sweeps do not visit active buckets. `used` is 0 once the bucket is no longer active.
  void update_active_key(std::string_view key, Tokens used) { active_.overwrite_key(key, used); }
  void finish_sweep() { previous_sweep_ = std::exchange(current_sweep_, {}); }
  // Returns up to 3 * TopKeys::kMaxSize distinct keys, in ascending order.
  [[nodiscard]] std::vector<std::string> get_keys() const;

 private:
  TopKeys active_;
  TopKeys current_sweep_;
  TopKeys previous_sweep_;
};

// Creates or replaces a budget. Changing `kind` or `per_key` reinitializes every bucket.
struct PutBudget {
  Budget budget;
};
struct DeleteBudget {
  std::string name;
};
// Refills the bucket of `key`, or all buckets if `key` is nullopt.
struct ResetBuckets {
  std::string budget;
  std::optional<std::string> key;
};
// A batch with no no-ops. It comes last, and is moved rather than copied.
using OverrideUpdates = std::vector<OverrideDelta>;
// An update names each budget in at most one PutBudget, DeleteBudget or keyless ResetBuckets, which
// precedes that budget's overrides.
using CatalogOperation =
    std::variant<PutBudget, DeleteBudget, OverrideDelta, OverrideUpdates, ResetBuckets>;

// Whether a refill takes longer than kLeaseTtl. After a crash, all other buckets start empty.
bool requires_persistence(const Limit& limit);
bool requires_persistence(const Budget& budget);

// A budget, and the coordinator's state for it that is not per bucket.
struct BudgetState {
  BudgetId id = 0;
  std::vector<Revision> revisions;
  Overrides overrides;
  TierNames tiers;
  std::uint64_t shard_seed = 0;
  bool persistent = false;  // requires_persistence() of the budget.
  // Set while a catalog update may make it persistent, so that all its buckets are written.
  bool force_persistence = false;
  ShardSet state_lost_shards;  // Where a crash lost the spending of non-persistent buckets.
  std::int64_t key_count = 0;
  BudgetCounters counters;
  TopUsageCandidates top_usage;
  TopKeys top_denied;  // Counts checks, and halves every 30 seconds.

  [[nodiscard]] const Budget& get_budget() const { return *revisions.back().budget; }
  // Changes whenever the budget does.
  [[nodiscard]] Generation get_generation() const { return revisions.back().generation; }
  [[nodiscard]] Limit get_limit(std::string_view key, TierId tier) const {
    return resolve_limit(get_budget(), overrides, key, tiers.get_name(tier));
  }
  // Returns 0 if the budget has no tier `name`.
  TierId get_tier_id(std::string_view name) {
    return get_budget().tiers.contains(name) ? tiers.intern_name(name) : 0;
  }
  [[nodiscard]] std::uint32_t get_shard(std::string_view key) const {
    return allot::compute_shard(shard_seed, key);
  }
  // Whether a bucket under `limit` must be committed before its tokens are granted.
  [[nodiscard]] bool should_persist(const Limit& limit) const {
    return persistent || force_persistence || requires_persistence(limit);
  }

  // Refunding tokens that were spent before a reset would over-credit the bucket.
  void record_reset(std::optional<std::string_view> key, Time now);
  [[nodiscard]] bool was_reset_since(std::string_view key, Time time) const;
  Time all_reset_at = Time::min();
  std::map<std::string, Time, std::less<>> key_reset_times;
};

// All budgets, by name and by id. A BudgetState has a stable address. Not thread-safe.
class Catalog {
 public:
  using BudgetMap = std::map<std::string, BudgetState, std::less<>>;

  [[nodiscard]] const BudgetMap& get_budgets() const { return budgets_; }
  [[nodiscard]] const BudgetState* find(std::string_view name) const;
  BudgetState* find(std::string_view name);
  BudgetState* find(BudgetId id);

  // Keeps the overrides of the budget that `record` replaces.
  BudgetState& put(const BudgetRecord& record);
  void put(const OverrideDelta& delta);
  BudgetMap::node_type extract(const BudgetState& budget_state);
  // Sets whether a crash lost the spending of the non-persistent buckets in `shards`.
  void set_state_lost(ShardSet shards, bool lost);
  // Ages `top_usage` and `top_denied`. Call it after each sweep.
  void decay_top_keys(Time now);
  // Erases the revisions that were already replaced at `generation`. No bucket may need them.
  void erase_revisions(Generation generation);

  // A position in the transfer of the catalog to an agent.
  struct Cursor {
    std::string budget;
    std::optional<std::string> key;  // nullopt until the budget itself is sent.
  };
  // Appends about one frame of deltas. Returns the next cursor, or nullopt at the end.
  std::optional<Cursor> append_page(const Cursor& from, std::vector<CatalogDelta>& deltas) const;

 private:
  BudgetMap budgets_;
  boost::unordered_flat_map<BudgetId, BudgetState*> by_id_;
  std::vector<BudgetId> revised_budget_ids_;
  Time next_decay_at_ = kNever;
};

BudgetDelta make_budget_update(const BudgetState& budget_state);
// Returns an upper bound on the encoded size of `delta`.
std::size_t estimate_frame_bytes(const CatalogDelta& delta);

}  // namespace allot::coordinator
