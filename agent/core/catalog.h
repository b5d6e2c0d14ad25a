#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include <array>
#include <atomic>
#include <memory>
#include <string_view>
#include <vector>

#include "common/wire/messages.h"
#include "common/wire/shard.h"

namespace allot::agent {

// One budget's decision counts, without peeks. Thread-safe.
struct BudgetCounters {
  using Counter = std::atomic<std::uint64_t>;
  Counter allowed;
  Counter shadow_denied;
  std::array<Counter, 5> denied;  // Indexed by DenyReason.
  Counter waited;                 // For the coordinator.
  Counter degraded;
  // Tokens spent beyond one for each allowed check, so a check of cost 1 needs only one increment.
  Counter extra_tokens;
  Counter denied_tokens;

  void record_allowed(Tokens cost) {
    ++allowed;
    if (cost > Tokens(1)) extra_tokens += cost.count() - 1;
  }
  [[nodiscard]] std::uint64_t get_spent_tokens() const { return allowed + extra_tokens; }
};

// The agent's state of one budget. Its buckets keep it alive after it is deleted.
struct BudgetState {
  BudgetId id = 0;  // 0 until a coordinator has assigned it.
  Generation generation = 0;
  std::shared_ptr<const Budget> budget;
  std::string name;
  Overrides overrides;
  TierNames tiers;
  std::uint64_t shard_seed = 0;
  std::uint64_t hash_seed = 0;
  // Increases when the budget or an override changes, so that buckets resolve their limits again.
  std::uint32_t version = 1;
  Time changed_at;
  bool deleted = false;
  std::int64_t key_count = 0;
  BudgetCounters counters;
  // The part of `counters` that has been reported to the coordinator.
  BudgetCounterDelta reported_counts;

  [[nodiscard]] std::uint64_t hash_key(std::string_view key) const {
    return key.empty() ? hash_seed : hash_bytes(key, hash_seed);
  }
};

// The agent's budgets, by name and by id. The const methods may run concurrently.
class Catalog {
 public:
  struct NameHash {
    using is_avalanching = void;  // NOLINT(readability-identifier-naming): Boost's name.
    std::size_t operator()(std::string_view name) const { return hash_bytes(name, 0); }
  };
  using BudgetMap =
      boost::unordered_flat_map<std::string_view, std::shared_ptr<BudgetState>, NameHash>;

  explicit Catalog(std::uint64_t seed) : seed_(seed) {}

  [[nodiscard]] const BudgetMap& get_budgets() const { return budgets_; }
  // Null if there is none.
  [[nodiscard]] const std::shared_ptr<BudgetState>& find(std::string_view name) const;
  [[nodiscard]] const std::shared_ptr<BudgetState>& find(BudgetId id) const;
  // Increases with every change.
  [[nodiscard]] std::uint64_t get_version() const { return version_; }
  // Returns the deltas that rebuild this catalog.
  [[nodiscard]] std::vector<CatalogDelta> to_deltas() const;

  void apply_delta(const CatalogDelta& delta, Time now);
  // Takes the contents of `other`. Budgets that are in both keep their buckets and counters.
  void replace(Catalog&& other, Time now);

 private:
  BudgetState& put_budget(const BudgetDelta& delta, Time now);
  void erase(std::string_view name);

  std::uint64_t seed_;
  std::uint64_t version_ = 0;
  BudgetMap budgets_;
  boost::unordered_flat_map<BudgetId, std::shared_ptr<BudgetState>> by_id_;
};

}  // namespace allot::agent
