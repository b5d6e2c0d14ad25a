#pragma once

#include <boost/intrusive/slist_hook.hpp>

#include <memory>

#include "agent/core/bucket/demand_estimator.h"
#include "agent/core/bucket/lease_state.h"
#include "agent/core/bucket/ledger.h"
#include "agent/core/bucket/local_limiter.h"
#include "agent/core/bucket/wait_queue.h"
#include "agent/core/catalog.h"

namespace allot::agent {

// Only outages and budgets with local enforcement approach this limit.
inline constexpr std::int64_t kMaxBucketsPerBudget = 1'000'000;

// The current time and the state of the links.
struct AgentContext {
  ClockReading clock;
  // The shards whose coordinator responds, or has just handed them over.
  ShardSet connected_shards;
  std::uint32_t fleet_size = 1;
  Duration round_trip{};
  const std::array<std::uint64_t, kShardCount>* acknowledged_sequences = nullptr;
  // Set if the agent has been in an outage since it started, so earlier spending is unknown.
  std::optional<Time> assumed_empty_at;

  [[nodiscard]] Time get_time() const { return clock.now; }
};

// An agent's state of one bucket. It owns the limit and the local limiter, and implements what
// involves several components. The fast path accesses it under its stripe lock; all else needs
// exclusive access. The base class links it into a report queue.
class BucketState : public boost::intrusive::slist_base_hook<> {
 public:
  BucketState(std::shared_ptr<BudgetState> budget, std::string_view bucket_key,
              std::uint32_t table_index, std::uint64_t id, Ledger& ledger);

  const std::shared_ptr<BudgetState> budget_state;
  const std::string key;
  const std::uint64_t hash;
  // Unique in this process, whereas `index` is reused.
  const std::uint64_t instance_id;
  const std::uint32_t index;
  const std::uint32_t shard;

  LeaseState lease;
  DemandEstimator demand;
  FleetEstimate fleet_estimate;
  // Null unless a check waits for tokens.
  std::unique_ptr<WaitQueue> wait_queue;
  PermitState permits;
  AdjustmentQueue adjustments;

  // Includes the shard, because a previous owner's grant may arrive after `index` was reused.
  [[nodiscard]] std::uint32_t get_correlation_id() const { return index * kShardCount + shard; }
  [[nodiscard]] const Budget& get_budget() const { return *budget_state->budget; }
  // The limit of the tier that was last passed to refresh_limit().
  [[nodiscard]] const Limit& get_limit() const { return limit_; }
  [[nodiscard]] bool uses_permits() const { return get_traits(limit_.kind).uses_permits; }
  [[nodiscard]] bool is_local() const { return get_budget().enforcement == Enforcement::kLocal; }
  [[nodiscard]] bool is_leased() const {
    return get_budget().enforcement == Enforcement::kLeased && !limit_.unlimited;
  }
  [[nodiscard]] bool is_limit_current(TierId tier) const {
    return budget_version_ == budget_state->version && tier_ == tier;
  }
  [[nodiscard]] bool is_connected(const AgentContext& context) const {
    return context.connected_shards.contains(shard);
  }
  // Whether on_outage applies.
  [[nodiscard]] bool is_unreachable(const AgentContext& context) const {
    return !is_connected(context) || lease.is_unavailable(context.get_time());
  }
  [[nodiscard]] TierId get_tier() const { return tier_; }
  // The tier of the last spend, which the local limiter meters. None before the first.
  [[nodiscard]] std::optional<TierId> get_last_spend_tier() const { return spend_tier_; }
  [[nodiscard]] TierId get_spend_tier() const { return spend_tier_.value_or(tier_); }
  // Increases when the local limiter discards spending that has not expired.
  [[nodiscard]] std::uint32_t get_limiter_generation() const { return limiter_generation_; }

  // Resolves the limit again if the budget or `tier` has changed.
  void refresh_limit(TierId tier, const AgentContext& context);
  // Call before spending under `tier`.
  void set_spend_tier(TierId tier, const AgentContext& context);
  // Creates it if necessary, and advances it to the current time.
  LocalLimiter& get_local_limiter(const AgentContext& context);
  void reset_local_limiter();

  // Spends `amount` unconditionally: leased tokens first, and the rest as an adjustment.
  void add_charge(Tokens amount, const AgentContext& context);
  void add_refund(Refund refund, const AgentContext& context);
  void add_fallback_spending(Tokens amount, const AgentContext& context);
  void refund_fallback_spending(LedgerItem& item, Tokens amount, const AgentContext& context);
  void handle_receipt(LedgerItem& item, const Receipt& receipt);
  void release_permits(Tokens count, const AgentContext& context);

  // Detects changes of demand, releases an unusable lease, and drops expired adjustments.
  void update_state(const AgentContext& context);
  // Returns when update_state() is next due, or none if the bucket can be evicted without loss.
  std::optional<Time> get_next_update_time(const AgentContext& context);
  [[nodiscard]] bool needs_report(const AgentContext& context) const;
  // Includes the lease's in-flight items. `sequence` is the frame's.
  void write_report(BucketReport& report, std::uint64_t sequence, const AgentContext& context);
  // Applies all of `grant` but its results for the in-flight items.
  void apply_grant(const Grant& grant, const AgentContext& context);
  void apply_recall(const Recall& recall, const AgentContext& context);
  // The shard has a new link, so nothing sent on the previous one gets a response. Unless
  // `new_epoch`, the coordinator received the frames up to `last_received_sequence`.
  void handle_new_session(std::uint64_t last_received_sequence, bool new_epoch);

 private:
  friend class BucketPin;
  friend class BucketTable;

  [[nodiscard]] Limit resolve_tier_limit(TierId tier) const;
  [[nodiscard]] LeaseState::ReportInput make_report_input(const AgentContext& context) const {
    return {demand.is_hot(), adjustments.get_due_time(demand.is_hot()), context.get_time()};
  }
  // Returns the open adjustment, and marks it as changed.
  Adjustment& edit_adjustment(const AgentContext& context);
  void expire_fallback_spending(const AgentContext& context);
  // Returns when to test again whether the local limiter is empty.
  Time get_limiter_expiry(const AgentContext& context);

  std::uint32_t budget_version_ = 0;  // When `limit_` was resolved.
  TierId tier_ = 0;
  std::optional<TierId> spend_tier_;
  Limit limit_;
  Ledger& ledger_;
  std::unique_ptr<LocalLimiter> local_limiter_;
  std::uint32_t limiter_generation_ = 0;
  // Whether `local_limiter_` has been clamped to the latest fleet estimate.
  bool limiter_bounded_ = false;
  // Unconfirmed charges, which `local_limiter_` spends if an outage begins.
  Tokens unmetered_charge_;
  std::uint32_t pin_count_ = 0;
  Time timer_at_ = kNever;
};

// A pointer that prevents its bucket's eviction. Needs exclusive access.
class BucketPin {
 public:
  explicit BucketPin(BucketState& bucket) : bucket_(&bucket) { ++bucket.pin_count_; }

  BucketState& operator*() const { return *bucket_; }
  BucketState* operator->() const { return bucket_.get(); }

 private:
  struct Unpin {
    void operator()(BucketState* bucket) const { --bucket->pin_count_; }
  };
  std::unique_ptr<BucketState, Unpin> bucket_;
};

}  // namespace allot::agent
