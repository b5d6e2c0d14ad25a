#pragma once

#include <deque>

#include "agent/core/bucket/bucket_table.h"
#include "agent/core/check/acquisition.h"

namespace allot::agent {

inline constexpr std::size_t kMaxTickets = 1'000'000;

// The unsettled tickets, which hold reservations and permits, and pin their buckets. Not
// thread-safe.
class TicketTable {
 public:
  explicit TicketTable(BucketTable& buckets) : buckets_(buckets) {}

  [[nodiscard]] std::size_t size() const { return slots_.size() - free_indexes_.size(); }
  // `acquisitions` must have been committed.
  Ticket issue(std::span<const Acquisition> acquisitions, Duration ttl, Time now);
  CheckError settle(Ticket ticket, std::span<const ActualCost> costs, const AgentContext& context);
  // Expires every ticket.
  void clear(const AgentContext& context);

  // Visits the buckets with a wait queue whose tickets were closed since the last call.
  void for_each_bucket_to_wake(auto visit) {
    for (const BucketState* bucket : buckets_to_wake_) visit(*bucket);
    buckets_to_wake_.clear();
  }

  [[nodiscard]] Time get_deadline() const { return timers_.get_next_deadline(); }
  void tick(const AgentContext& context);

 private:
  struct TicketItem {
    BucketPin bucket;
    Tokens cost;
    Time spent_at;
    TokenSource source = TokenSource::kNone;
    std::uint32_t limiter_generation = 0;
    Ledger::Item fallback_item;  // The adjustment that reports it, if `source` is kFallback.
  };
  struct Slot {
    std::uint64_t id = 0;  // 0 while free.
    Time expires_at;
    Time timer_at = kNever;
    absl::InlinedVector<TicketItem, 1> items;
  };
  using CostMatches = std::inplace_vector<std::pair<const TicketItem*, Tokens>, kMaxCheckItems>;

  static CheckError match_costs(const Slot& slot, std::span<const ActualCost> costs,
                                CostMatches& matches);
  static void apply_actual_cost(const TicketItem& item, Tokens cost, const AgentContext& context);
  void close(Slot& slot, const AgentContext& context);

  BucketTable& buckets_;
  std::deque<Slot> slots_;
  std::vector<std::uint32_t> free_indexes_;
  std::uint64_t issued_count_ = 0;
  std::vector<BucketState*> buckets_to_wake_;
  TimerHeap<std::uint32_t> timers_;
};

}  // namespace allot::agent
