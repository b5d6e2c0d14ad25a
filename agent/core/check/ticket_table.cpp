#include "agent/core/check/ticket_table.h"

#include <algorithm>

namespace allot::agent {
namespace {

// An id is a sequence number above a slot index. Suspended checks can take the count above
// kMaxTickets.
constexpr unsigned kTicketIndexBits = 21;
static_assert(2 * kMaxTickets < 1U << kTicketIndexBits);

std::uint32_t get_ticket_index(std::uint64_t id) {
  return static_cast<std::uint32_t>(id % (1U << kTicketIndexBits));
}

}  // namespace

Ticket TicketTable::issue(std::span<const Acquisition> acquisitions, Duration ttl, Time now) {
  if (free_indexes_.empty()) {
    free_indexes_.push_back(static_cast<std::uint32_t>(slots_.size()));
    slots_.emplace_back();
  }
  const std::uint32_t index = free_indexes_.back();
  free_indexes_.pop_back();
  Slot& slot = slots_[index];
  slot.id = ++issued_count_ << kTicketIndexBits | index;
  slot.expires_at = now + ttl;
  for (const Acquisition& acquisition : acquisitions) {
    BucketState& bucket = *acquisition.bucket;
    slot.items.push_back({BucketPin(bucket), acquisition.cost, acquisition.spent_at,
                          acquisition.source, bucket.get_limiter_generation(),
                          acquisition.source == TokenSource::kFallback
                              ? bucket.adjustments.get_open_item()
                              : nullptr});
  }
  timers_.schedule_timer(slot.timer_at, slot.expires_at, index);
  return {slot.id, slot.expires_at};
}

CheckError TicketTable::match_costs(const Slot& slot, std::span<const ActualCost> costs,
                                    CostMatches& matches) {
  const auto uses_permits = [](const TicketItem& item) { return item.bucket->uses_permits(); };
  if (costs.empty() && std::ranges::none_of(slot.items, uses_permits))
    return CheckError::kMissingCost;
  for (const ActualCost& cost : costs) {
    bool named = cost.budget.empty();
    for (const TicketItem& item : slot.items) {
      if (!cost.budget.empty() && cost.budget != item.bucket->budget_state->name) continue;
      named = true;
      if (uses_permits(item)) continue;
      const bool other_budget = !matches.empty() && matches.back().first->bucket->budget_state !=
                                                        item.bucket->budget_state;
      if ((cost.budget.empty() && other_budget) || matches.size() == kMaxCheckItems)
        return CheckError::kMissingCost;
      matches.emplace_back(&item, cost.cost);
    }
    if (!named) return CheckError::kNotOnTicket;
  }
  return CheckError::kNone;
}

CheckError TicketTable::settle(Ticket ticket, std::span<const ActualCost> costs,
                               const AgentContext& context) {
  if (context.get_time() >= ticket.expires_at || get_ticket_index(ticket.id) >= slots_.size())
    return CheckError::kUnknownTicket;
  Slot& slot = slots_[get_ticket_index(ticket.id)];
  // It has not expired, so a different id means that it was already settled.
  if (slot.id != ticket.id) return CheckError::kNone;
  CostMatches matches;
  if (const CheckError error = match_costs(slot, costs, matches); error != CheckError::kNone)
    return error;
  for (const auto& [item, cost] : matches) apply_actual_cost(*item, cost, context);
  close(slot, context);
  return CheckError::kNone;
}

void TicketTable::apply_actual_cost(const TicketItem& item, Tokens cost,
                                    const AgentContext& context) {
  BucketState& bucket = *item.bucket;
  if (item.source == TokenSource::kNone || cost == item.cost) return;
  bucket.refresh_limit(bucket.get_spend_tier(), context);
  if (cost > item.cost) {
    bucket.budget_state->counters.extra_tokens += (cost - item.cost).count();
    return bucket.add_charge(cost - item.cost, context);
  }
  const Tokens unused = item.cost - cost;
  if (item.source != TokenSource::kFallback && item.source != TokenSource::kLocal) {
    return bucket.add_refund({unused, item.spent_at}, context);
  }
  if (item.limiter_generation != bucket.get_limiter_generation()) return;
  const Tokens credit = bucket.get_local_limiter(context).refund(unused, item.spent_at);
  if (item.fallback_item) bucket.refund_fallback_spending(*item.fallback_item, credit, context);
}

void TicketTable::close(Slot& slot, const AgentContext& context) {
  for (TicketItem& item : slot.items) {
    BucketState& bucket = *item.bucket;
    const auto guard = buckets_.reschedule_on_exit(bucket, context);
    const BucketPin pin = std::move(item.bucket);  // Released before `guard` runs.
    if (bucket.uses_permits() && item.source != TokenSource::kNone)
      bucket.release_permits(item.cost, context);
    if (bucket.wait_queue) buckets_to_wake_.push_back(&bucket);
  }
  slot.items.clear();
  free_indexes_.push_back(get_ticket_index(std::exchange(slot.id, 0)));
}

void TicketTable::clear(const AgentContext& context) {
  for (Slot& slot : slots_) {
    if (slot.id != 0) close(slot, context);
  }
}

void TicketTable::tick(const AgentContext& context) {
  while (const auto due = timers_.pop_expired(context.get_time())) {
    Slot& slot = slots_[due->item];
    if (slot.timer_at != due->deadline) continue;
    slot.timer_at = kNever;
    if (slot.id == 0) continue;
    if (slot.expires_at <= context.get_time()) {
      close(slot, context);
    } else {
      timers_.schedule_timer(slot.timer_at, slot.expires_at, due->item);
    }
  }
}

}  // namespace allot::agent
