#pragma once

#include "common/base/timer_heap.h"
#include "coordinator/core/bucket/bucket_table.h"
#include "coordinator/core/lease/tier_switcher.h"
#include "coordinator/core/session/agent_registry.h"

namespace allot::coordinator {

// The coordinator's side of the lease protocol: handles reports, and grants, recalls and expires
// leases. Not thread-safe.
class LeaseManager {
 public:
  LeaseManager(ShardOwnership& shards, BucketTable& buckets, AgentRegistry& registry,
               GroupCommitter& committer, Outbox& outbox, std::uint64_t seed)
      : shards_(shards),
        buckets_(buckets),
        registry_(registry),
        committer_(committer),
        outbox_(outbox),
        tier_switcher_(buckets, seed) {}

  void handle_report(BudgetState& budget_state, AgentState& agent, const BucketReport& report,
                     ClockReading clock);
  // Refills `bucket` once its lease holders have reported their spending.
  void reset_bucket(Bucket& bucket);

  // Erases the budget's active buckets, and rejects their pending requests.
  void erase_budget(const BudgetState& budget_state, ClockReading clock);

  // Tracks the lease that BucketTable::restore_bucket() added to `bucket`.
  void recover_leases(const Bucket& bucket);
  // Ends takeovers and expires recovered leases, as far as the agents' reports allow.
  void update_takeover(ClockReading clock);

  // Stops leasing from `shards`, and recalls their leases.
  void drain_shards(ShardSet shards, ClockReading clock);
  // Whether `shards` have no open recall, and no leases except permits.
  [[nodiscard]] bool is_drained(ShardSet shards, ClockReading clock);

  [[nodiscard]] Time get_deadline() const { return timers_.get_next_deadline(); }
  // Must precede any other call with a later `clock`, so that each lease expires at its own time.
  void tick(ClockReading clock);

  [[nodiscard]] std::uint64_t get_request_count() const { return request_count_; }
  [[nodiscard]] std::uint64_t get_recall_count() const { return recall_count_; }
  DroppedSpending take_dropped_spending() { return std::exchange(dropped_spending_, {}); }

 private:
  struct LeaseTimer {
    BucketId bucket;
    std::optional<Incarnation> holder;  // nullopt for a recall deadline.
  };

  void apply_reported_lease(Bucket& bucket, AgentState& agent, const BucketReport& report);
  void handle_adjustments(Bucket& bucket, AgentState& agent, const BucketReport& report);
  Receipt apply_adjustment(Bucket& bucket, AgentState& agent, const Adjustment& adjustment);
  void apply_refund(Bucket& bucket, Tokens& refundable, Refund refund) const;
  void drop_adjustments(BudgetState& budget_state, const AgentState& agent,
                        const BucketReport& report);
  [[nodiscard]] bool has_key_capacity(const BudgetState& budget_state,
                                      const BucketReport& report) const;
  void handle_lease_request(Bucket& bucket, AgentState& agent, const BucketReport& request,
                            TierId tier);
  [[nodiscard]] bool is_unavailable(const Bucket& bucket, const AgentState& agent,
                                    const BucketReport& request) const;
  struct GrantOptions {
    bool just_recalled = false;
    bool has_pending_checks = false;  // Other pending checks are still to be answered.
  };
  void send_grant(Bucket& bucket, AgentState& agent, const BucketReport& request,
                  GrantOptions options);
  void send_message(Bucket& bucket, LinkId link, GroupCommitter::Message message);

  void recall_leases(Bucket& bucket, Incarnation excluded_holder, bool release_all);
  void update_recall(Bucket& bucket);

  void expire_recovered_leases(std::uint32_t shard, ClockReading clock);
  void schedule_lease_timer(Bucket& bucket, Incarnation holder);
  void expire_lease(Bucket& bucket, Incarnation holder);

  ShardOwnership& shards_;
  BucketTable& buckets_;
  AgentRegistry& registry_;
  GroupCommitter& committer_;
  Outbox& outbox_;
  TierSwitcher tier_switcher_;
  TimerHeap<LeaseTimer> timers_;
  DroppedSpending dropped_spending_;
  ShardSet recovered_lease_shards_;  // Shards that may have recovered leases.
  ShardSet expiry_pending_shards_;   // The subset where those may be more than permits.
  std::uint64_t request_count_ = 0;
  std::uint64_t recall_count_ = 0;
};

}  // namespace allot::coordinator
