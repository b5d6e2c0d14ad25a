#pragma once

#include <deque>

#include "agent/core/check/check_pipeline.h"
#include "agent/core/check/unresolved_check_queue.h"

namespace allot::agent {

inline constexpr std::size_t kMaxPendingChecks = 131'072;  // Including those in wait queues.
inline constexpr std::size_t kMaxWaitingChecks = 32'768;

// Whether the agent may keep one more bucket of `item`'s budget.
bool has_bucket_capacity(const ResolvedItem& item, const AgentContext& context);

// The slow path. It suspends a check until the coordinator has responded for all of its undecided
// acquisitions, or in a wait queue until tokens are available. It then spends on all of the check's
// buckets or on none. Not thread-safe.
class CheckProcessor {
 public:
  CheckProcessor(const Catalog& catalog, BucketTable& buckets, TicketTable& tickets,
                 DecisionListener& listener)
      : catalog_(catalog), buckets_(buckets), tickets_(tickets), listener_(listener) {}

  // Returns true with `decision` set, or false if the check was suspended. Its timeouts count from
  // `arrived_at`.
  bool start_check(const ResolvedCheck& resolved, RequestId request_id, Time arrived_at,
                   const AgentContext& context, Decision& decision);
  void cancel(RequestId request_id, const AgentContext& context);
  [[nodiscard]] std::size_t size() const { return index_by_request_.size(); }

  // Moves up to kMaxTokenRequests pending items of one tier into `bucket`'s next lease request.
  // Drops items whose check was cancelled or has timed out.
  void add_pending_to_request(BucketState& bucket, const AgentContext& context);
  // Prefetches the first pending check of `bucket`'s in-flight request into the CPU cache.
  [[gnu::always_inline]] void prefetch_pending_check(const BucketState& bucket) const {
    const std::span items = bucket.lease.get_in_flight_items();
    if (!items.empty()) prefetch(&pending_[items[0].check_index]);
  }
  // Applies `grant` to the checks of the in-flight request. Call after BucketState::apply_grant().
  void handle_grant(BucketState& bucket, const Grant& grant, const AgentContext& context);
  // Decides by on_outage every check that waits for a disconnected shard.
  void resume_disconnected(const AgentContext& context);
  void stop_waiting(const AgentContext& context);
  // Schedules a retry of the checks at the head of `bucket`'s wait queue.
  void wake_queue_head(const BucketState& bucket, Time now);

  [[nodiscard]] Time get_deadline() const;
  void tick(const AgentContext& context);

 private:
  struct PendingCheck {
    std::uint32_t index = 0;
    std::uint32_t attempt_id = 0;  // Increases to invalidate earlier PendingItems and timeouts.
    RequestId request_id = 0;
    CheckParameters parameters;
    absl::InlinedVector<Acquisition, 1> acquisitions;
    absl::InlinedVector<BucketPin, 1> pins;  // One for each of `acquisitions`.
    AcquisitionIndexes acquisition_indexes;
    std::size_t unanswered_count = 0;
    bool demand_recorded = false;
    bool peek_only =
        false;  // Its token requests were peeks, so it must not spend on their results.
    Time wait_deadline;
    Time timer_at = kNever;
    const Acquisition* queued_acquisition = nullptr;
    OwnedCheck check;  // Assigned when it is first suspended.

    [[nodiscard]] WaitQueue::Waiter make_waiter(const Acquisition& acquisition) const {
      return {parameters.arrival_sequence, acquisition.cost,
              static_cast<bool>(acquisition.min_remaining)};
    }
  };
  struct TimeoutEntry {
    Time suspended_at;
    std::uint32_t check_index;
    std::uint32_t attempt_id;
  };

  PendingCheck& allocate_pending();
  bool add_acquisitions(PendingCheck& pending, const ResolvedCheck& resolved,
                        const AgentContext& context, Decision& decision);
  bool try_decide_check(PendingCheck& pending, Time suspended_at, const AgentContext& context,
                        Decision& decision);
  void evaluate_acquisitions(PendingCheck& pending, const AgentContext& context);
  void suspend_check(PendingCheck& pending, Time suspended_at, const AgentContext& context);
  bool finish_check(PendingCheck& pending, const AgentContext& context, Decision& decision);
  bool restart_check(PendingCheck& pending, const AgentContext& context, Decision& decision);
  void resume_check(PendingCheck& pending, const AgentContext& context);
  void reevaluate_pending(BucketState& bucket, const AgentContext& context);
  void clear_acquisitions(PendingCheck& pending, const AgentContext& context);
  void free_pending(PendingCheck& pending, const AgentContext& context);
  void notify_listener(PendingCheck& pending, const AgentContext& context);

  bool try_wait_for_tokens(PendingCheck& pending, const AgentContext& context);
  void enqueue_waiter(PendingCheck& pending, const Acquisition& acquisition, Time now);
  void remove_waiter(PendingCheck& pending, Time now);

  void erase_stale_timeouts();

  const Catalog& catalog_;
  BucketTable& buckets_;
  TicketTable& tickets_;
  DecisionListener& listener_;
  std::deque<PendingCheck> pending_;
  std::vector<std::uint32_t> free_indexes_;
  boost::unordered_flat_map<RequestId, std::uint32_t> index_by_request_;
  std::deque<TimeoutEntry> timeouts_;
  TimerHeap<std::uint32_t> timers_;
  std::uint64_t arrival_count_ = 0;
  std::size_t waiter_count_ = 0;
  bool waiting_enabled_ = true;
  Decision scratch_decision_;
};

}  // namespace allot::agent
