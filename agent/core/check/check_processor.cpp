#include "agent/core/check/check_processor.h"

#include <algorithm>

namespace allot::agent {
namespace {

bool is_shard_connected(const ResolvedItem& item, const AgentContext& context) {
  return context.connected_shards.contains(
      compute_shard((*item.budget_state)->shard_seed, item.key));
}

// A budget that never denies counts all keys beyond the agent's capacity in this one bucket.
constexpr std::string_view kOverflowKey = " overflow";

bool never_denies(const ResolvedItem& item, const AgentContext& context) {
  const Budget& budget = *(*item.budget_state)->budget;
  return budget.shadow ||
         (!is_shard_connected(item, context) && budget.on_outage == OutagePolicy::kAllow &&
          budget.enforcement != Enforcement::kLocal);
}

}  // namespace

// A connected coordinator enforces max_keys, since the agent then keeps its buckets only briefly.
bool has_bucket_capacity(const ResolvedItem& item, const AgentContext& context) {
  const BudgetState& budget_state = **item.budget_state;
  const Budget& budget = *budget_state.budget;
  if (budget_state.key_count >= kMaxBucketsPerBudget) return false;
  if (budget_state.key_count < budget.max_keys) return true;
  return budget.enforcement != Enforcement::kLocal &&
         (budget.on_outage != OutagePolicy::kFallback || is_shard_connected(item, context));
}

CheckProcessor::PendingCheck& CheckProcessor::allocate_pending() {
  if (free_indexes_.empty()) {
    free_indexes_.push_back(static_cast<std::uint32_t>(pending_.size()));
    pending_.emplace_back().index = free_indexes_.back();
  }
  PendingCheck& pending = pending_[free_indexes_.back()];
  free_indexes_.pop_back();
  if (!free_indexes_.empty()) prefetch(&pending_[free_indexes_.back()]);
  return pending;
}

bool CheckProcessor::start_check(const ResolvedCheck& resolved, RequestId request_id,
                                 Time arrived_at, const AgentContext& context, Decision& decision) {
  PendingCheck& pending = allocate_pending();
  pending.request_id = request_id;
  pending.parameters.arrival_sequence = ++arrival_count_;
  pending.wait_deadline = arrived_at + resolved.check.max_wait;
  pending.demand_recorded = false;
  if (add_acquisitions(pending, resolved, context, decision) &&
      !try_decide_check(pending, arrived_at, context, decision)) {
    index_by_request_[request_id] = pending.index;
    pending.check.assign(resolved.check);
    return false;
  }
  free_pending(pending, context);
  return true;
}

// Creates and pins the buckets. Returns false with `decision` set if an item can have none.
bool CheckProcessor::add_acquisitions(PendingCheck& pending, const ResolvedCheck& resolved,
                                      const AgentContext& context, Decision& decision) {
  const Check& check = resolved.check;
  for (const ResolvedItem& item : resolved.items) {
    const std::size_t item_index = pending.acquisition_indexes.size();
    BucketState* bucket = item.bucket;
    // An earlier item may have created it.
    if (bucket == nullptr && item_index > 0) bucket = buckets_.find(**item.budget_state, item.key);
    if (bucket == nullptr) {
      if (has_bucket_capacity(item, context)) {
        bucket = &buckets_.add(*item.budget_state, item.key);
      } else if (never_denies(item, context)) {
        bucket = &buckets_.find_or_add(*item.budget_state, kOverflowKey);
      } else {
        build_overloaded_decision(resolved, item_index, decision);
        return false;
      }
    }
    add_acquisition(pending.acquisitions, pending.acquisition_indexes, *bucket, item.tier,
                    check.items[item_index]);
    if (pending.acquisitions.size() > pending.pins.size()) pending.pins.emplace_back(*bucket);
  }
  if (resolved.error != CheckError::kNone) {
    decision = resolved.make_error_decision();
    return false;
  }
  const std::uint64_t arrival_sequence = pending.parameters.arrival_sequence;
  pending.parameters = make_check_parameters(check, pending.acquisitions);
  pending.parameters.arrival_sequence = arrival_sequence;
  for (Acquisition& acquisition : pending.acquisitions) {
    BucketState& bucket = *acquisition.bucket;
    if (pending.parameters.reserve) bucket.lease.enable_refunds();
    acquisition.requests_permits = !check.peek && get_traits(bucket.get_budget().kind).uses_permits;
    if (acquisition.requests_permits) bucket.permits.add_pending_check(check.ticket_ttl);
  }
  return true;
}

void CheckProcessor::evaluate_acquisitions(PendingCheck& pending, const AgentContext& context) {
  for (Acquisition& acquisition : pending.acquisitions) {
    if (acquisition.is_final()) continue;
    acquisition.bucket->refresh_limit(acquisition.tier, context);
    evaluate_acquisition(acquisition, pending.parameters, context);
  }
}

bool CheckProcessor::try_decide_check(PendingCheck& pending, Time suspended_at,
                                      const AgentContext& context, Decision& decision) {
  evaluate_acquisitions(pending, context);
  const bool ticket_limit_reached = tickets_.size() >= kMaxTickets && pending.parameters.reserve;
  for (Acquisition& acquisition : pending.acquisitions) {
    if (!pending.demand_recorded)
      record_demand(acquisition, pending.parameters, context.get_time());
    if (ticket_limit_reached || (acquisition.is_undecided() && size() >= kMaxPendingChecks))
      deny_acquisition(acquisition, DenyReason::kOverloaded, kOverloadedRetryDelay, context);
  }
  pending.demand_recorded = true;
  if (std::ranges::any_of(pending.acquisitions, &Acquisition::is_undecided))
    suspend_check(pending, suspended_at, context);
  return pending.unanswered_count == 0 && finish_check(pending, context, decision);
}

void CheckProcessor::suspend_check(PendingCheck& pending, Time suspended_at,
                                   const AgentContext& context) {
  // A check that is already denied only peeks, to find the budget with the longest wait.
  const bool peek_only = pending.parameters.peek ||
                         std::ranges::any_of(pending.acquisitions, &Acquisition::denies_check);
  // A debit is final, so it is requested only when no other acquisition can still be denied.
  const bool is_only_undecided =
      std::ranges::count_if(pending.acquisitions, &Acquisition::is_undecided) == 1;
  for (std::uint32_t index = 0; index < pending.acquisitions.size(); ++index) {
    Acquisition& acquisition = pending.acquisitions[index];
    BucketState& bucket = *acquisition.bucket;
    if (!peek_only && acquisition.source == TokenSource::kLeasedBucket)
      escrow_acquisition(acquisition, context.get_time());
    if (!acquisition.is_undecided()) continue;
    if (peek_only && !pending.parameters.peek &&
        bucket.fleet_estimate.is_recent(context.get_time()) &&
        acquisition.get_required_tokens() <= bucket.fleet_estimate.get_remote_tokens()) {
      apply_grant_result(acquisition, TokenRequest::Mode::kPeek, Duration(), Time(), context);
      continue;
    }
    const auto mode = peek_only                                     ? TokenRequest::Mode::kPeek
                      : is_only_undecided && !bucket.uses_permits() ? TokenRequest::Mode::kDebit
                                                                    : TokenRequest::Mode::kEscrow;
    bucket.lease.add_pending_item({pending.index,
                                   pending.attempt_id,
                                   index,
                                   acquisition.tier,
                                   {acquisition.cost, acquisition.min_remaining, mode}});
    acquisition.waited = true;
    ++pending.unanswered_count;
  }
  pending.peek_only = peek_only;
  if (pending.unanswered_count == 0) return;
  timeouts_.push_back({suspended_at, pending.index, pending.attempt_id});
  for (const Acquisition& acquisition : pending.acquisitions)
    buckets_.reschedule_bucket(*acquisition.bucket, context);
}

// Returns false if the check goes on to wait for tokens.
bool CheckProcessor::finish_check(PendingCheck& pending, const AgentContext& context,
                                  Decision& decision) {
  ++pending.attempt_id;
  pending.unanswered_count = 0;
  pending.peek_only = false;
  const auto deleted = [](const Acquisition& acquisition) {
    return acquisition.bucket->budget_state->deleted;
  };
  if (std::ranges::any_of(pending.acquisitions, deleted))
    return restart_check(pending, context, decision);
  if (try_wait_for_tokens(pending, context)) return false;
  // A wait queue is demand even with no arrivals. Without a lease it would advance by one check for
  // each round trip.
  for (const Acquisition& acquisition : pending.acquisitions) {
    if (pending.queued_acquisition != nullptr && !acquisition.is_denied())
      record_demand(acquisition, pending.parameters, context.get_time());
  }
  finalize_check(pending.acquisitions, pending.acquisition_indexes, pending.parameters, context,
                 &tickets_, decision);
  return true;
}

// One of the check's budgets was deleted, and another with that name may have replaced it.
bool CheckProcessor::restart_check(PendingCheck& pending, const AgentContext& context,
                                   Decision& decision) {
  for (Acquisition& acquisition : pending.acquisitions) roll_back_acquisition(acquisition, context);
  clear_acquisitions(pending, context);
  return !add_acquisitions(pending, {pending.check.get(), catalog_, buckets_}, context, decision) ||
         try_decide_check(pending, context.get_time(), context, decision);
}

// No more grants are expected. An acquisition that was denied before the suspension stays denied.
void CheckProcessor::resume_check(PendingCheck& pending, const AgentContext& context) {
  for (Acquisition& acquisition : pending.acquisitions) {
    if (acquisition.state == Acquisition::State::kDeniedTentative)
      acquisition.state = Acquisition::State::kDeniedFinal;
    if (acquisition.state == Acquisition::State::kAllowedTentative && pending.peek_only)
      acquisition.state = Acquisition::State::kAllowedFinal;
    acquisition.timed_out = true;
  }
  evaluate_acquisitions(pending, context);
  if (finish_check(pending, context, scratch_decision_)) notify_listener(pending, context);
}

void CheckProcessor::notify_listener(PendingCheck& pending, const AgentContext& context) {
  index_by_request_.erase(pending.request_id);
  listener_.handle_decision(pending.request_id, scratch_decision_);
  free_pending(pending, context);
}

void CheckProcessor::clear_acquisitions(PendingCheck& pending, const AgentContext& context) {
  remove_waiter(pending, context.get_time());
  pending.pins.erase(pending.pins.begin(), pending.pins.end());
  for (const Acquisition& acquisition : pending.acquisitions) {
    BucketState& bucket = *acquisition.bucket;
    LeaseState& lease = bucket.lease;
    const auto guard = buckets_.reschedule_on_exit(bucket, context);
    // Without a report, a crash would block the permits for the TTL of a check that got no ticket.
    if (acquisition.requests_permits && bucket.permits.remove_pending_check() &&
        (bucket.permits.get_used_permits() || lease.is_reported_hot()))
      lease.schedule_report();
    if (!acquisition.crosses_low_watermark || lease.is_request_in_flight()) continue;
    // While exhausted, a request would get nothing, but the pool must refill the unfilled capacity.
    bucket.fleet_estimate.is_exhausted(context.get_time()) ? lease.schedule_report()
                                                           : lease.schedule_request();
  }
  pending.acquisitions.resize(0);  // Unlike clear(), it keeps the memory.
  pending.acquisition_indexes.clear();
}

void CheckProcessor::free_pending(PendingCheck& pending, const AgentContext& context) {
  clear_acquisitions(pending, context);
  ++pending.attempt_id;
  pending.unanswered_count = 0;
  free_indexes_.push_back(pending.index);
  erase_stale_timeouts();
}

void CheckProcessor::cancel(RequestId request_id, const AgentContext& context) {
  const auto found = index_by_request_.find(request_id);
  if (found == index_by_request_.end()) return;
  PendingCheck& pending = pending_[found->second];
  index_by_request_.erase(found);
  for (Acquisition& acquisition : pending.acquisitions) roll_back_acquisition(acquisition, context);
  free_pending(pending, context);
}

void CheckProcessor::add_pending_to_request(BucketState& bucket, const AgentContext& context) {
  const auto is_stale = [this](const PendingItem& item) {
    return pending_[item.check_index].attempt_id != item.attempt_id;
  };
  if (const auto tier = bucket.lease.add_pending_to_request(is_stale))
    bucket.refresh_limit(*tier, context);
}

void CheckProcessor::handle_grant(BucketState& bucket, const Grant& grant,
                                  const AgentContext& context) {
  // The caller may evict `bucket` next, so finished checks must not schedule its eviction timer.
  const BucketPin pin(bucket);
  const PendingItemList requested_items = bucket.lease.take_in_flight_items();
  const std::uint32_t lease_generation = bucket.lease.get_bucket().get_lease_generation();
  for (std::size_t index = 0; index < requested_items.size(); ++index) {
    const PendingItem& item = requested_items[index];
    PendingCheck& pending = pending_[item.check_index];
    const bool is_pending = pending.attempt_id == item.attempt_id;
    Acquisition abandoned{.bucket = &bucket, .cost = item.token_request.cost};
    Acquisition& acquisition =
        is_pending ? pending.acquisitions[item.acquisition_index] : abandoned;
    if (grant.status == Grant::Status::kOk) {
      apply_grant_result(acquisition, item.token_request.mode, grant.retry_delays[index],
                         grant.coordinator_time, context);
      acquisition.lease_generation = lease_generation;
    } else if (grant.status == Grant::Status::kOverloaded) {
      deny_acquisition(acquisition, DenyReason::kOverloaded, kOverloadedRetryDelay, context);
    }
    if (!is_pending) {
      roll_back_acquisition(abandoned, context);
    } else if (--pending.unanswered_count == 0) {
      resume_check(pending, context);
    }
  }
  reevaluate_pending(bucket, context);
  if (grant.lease && grant.lease->increment.tokens) wake_queue_head(bucket, context.get_time());
}

// After a grant, the items that arrived during its request may be decided without another.
void CheckProcessor::reevaluate_pending(BucketState& bucket, const AgentContext& context) {
  for (const PendingItem& item : bucket.lease.take_pending_items()) {
    PendingCheck& pending = pending_[item.check_index];
    if (pending.attempt_id != item.attempt_id) continue;
    Acquisition& acquisition = pending.acquisitions[item.acquisition_index];
    if (bucket.is_limit_current(acquisition.tier))
      evaluate_acquisition(acquisition, pending.parameters, context);
    if (acquisition.is_undecided()) {
      bucket.lease.add_pending_item(item);
      continue;
    }
    if (acquisition.source == TokenSource::kLeasedBucket &&
        item.token_request.mode != TokenRequest::Mode::kPeek)
      escrow_acquisition(acquisition, context.get_time());
    if (--pending.unanswered_count == 0) resume_check(pending, context);
  }
}

void CheckProcessor::resume_disconnected(const AgentContext& context) {
  const auto is_disconnected = [&](const Acquisition& acquisition) {
    return acquisition.is_undecided() && !acquisition.bucket->is_connected(context);
  };
  // A copy, because each finished check erases entries of `timeouts_`.
  for (const TimeoutEntry& deadline : std::deque(timeouts_)) {
    PendingCheck& pending = pending_[deadline.check_index];
    if (pending.attempt_id == deadline.attempt_id &&
        std::ranges::any_of(pending.acquisitions, is_disconnected))
      resume_check(pending, context);
  }
  erase_stale_timeouts();
}

void CheckProcessor::erase_stale_timeouts() {
  while (!timeouts_.empty() &&
         pending_[timeouts_.front().check_index].attempt_id != timeouts_.front().attempt_id) {
    timeouts_.pop_front();
  }
}

Time CheckProcessor::get_deadline() const {
  return std::min(
      timers_.get_next_deadline(),
      timeouts_.empty() ? kNever : timeouts_.front().suspended_at + kCoordinatorTimeout);
}

// Returns whether the check was denied and now waits in the queue of the bucket with the longest
// wait.
bool CheckProcessor::try_wait_for_tokens(PendingCheck& pending, const AgentContext& context) {
  const Time now = context.get_time();
  if (!pending.parameters.can_wait || !waiting_enabled_ || now >= pending.wait_deadline)
    return false;
  Acquisition* slowest = nullptr;
  for (Acquisition& acquisition : pending.acquisitions) {
    if (acquisition.denies_check() &&
        (slowest == nullptr || acquisition.decision.retry_after > slowest->decision.retry_after))
      slowest = &acquisition;
  }
  if (slowest == nullptr || slowest->decision.retry_after == kForever ||
      slowest->decision.reason == DenyReason::kOverloaded)
    return false;
  if (pending.queued_acquisition == nullptr && waiter_count_ >= kMaxWaitingChecks) {
    deny_acquisition(*slowest, DenyReason::kOverloaded, kOverloadedRetryDelay, context);
    return false;
  }
  if (pending.queued_acquisition != slowest) enqueue_waiter(pending, *slowest, now);
  // No message announces refunds or raised limits, so the head retries in each report interval.
  const bool is_head = slowest->bucket->wait_queue->is_head(pending.make_waiter(*slowest));
  const Time retry_at =
      is_head ? now + std::min(slowest->decision.retry_after, kReportInterval) : kNever;
  timers_.schedule_timer(pending.timer_at, std::min(retry_at, pending.wait_deadline),
                         pending.index);
  for (Acquisition& acquisition : pending.acquisitions) {
    roll_back_acquisition(acquisition, context);
    acquisition.state = Acquisition::State::kUndecided;
    acquisition.timed_out = false;
    buckets_.reschedule_bucket(*acquisition.bucket, context);
  }
  return true;
}

void CheckProcessor::enqueue_waiter(PendingCheck& pending, const Acquisition& acquisition,
                                    Time now) {
  remove_waiter(pending, now);
  if (!acquisition.bucket->wait_queue)
    acquisition.bucket->wait_queue = std::make_unique<WaitQueue>();
  acquisition.bucket->wait_queue->insert(pending.make_waiter(acquisition), pending.index);
  pending.queued_acquisition = &acquisition;
  ++waiter_count_;
}

void CheckProcessor::remove_waiter(PendingCheck& pending, Time now) {
  const Acquisition* acquisition = std::exchange(pending.queued_acquisition, nullptr);
  if (acquisition == nullptr) return;
  --waiter_count_;
  BucketState& bucket = *acquisition->bucket;
  const WaitQueue::Waiter waiter = pending.make_waiter(*acquisition);
  const bool was_head = bucket.wait_queue->is_head(waiter);
  bucket.wait_queue->erase(waiter);
  if (bucket.wait_queue->empty()) bucket.wait_queue.reset();
  if (was_head) wake_queue_head(bucket, now);
}

void CheckProcessor::wake_queue_head(const BucketState& bucket, Time now) {
  if (!bucket.wait_queue) return;
  bucket.wait_queue->for_each_head(
      [&](std::uint32_t index) { timers_.schedule_timer(pending_[index].timer_at, now, index); });
}

void CheckProcessor::stop_waiting(const AgentContext& context) {
  waiting_enabled_ = false;
  for (PendingCheck& pending : pending_) {
    if (pending.queued_acquisition != nullptr)
      timers_.schedule_timer(pending.timer_at, context.get_time(), pending.index);
  }
  tick(context);
}

void CheckProcessor::tick(const AgentContext& context) {
  erase_stale_timeouts();
  while (!timeouts_.empty() &&
         timeouts_.front().suspended_at + kCoordinatorTimeout <= context.get_time()) {
    resume_check(pending_[timeouts_.front().check_index], context);
    erase_stale_timeouts();
  }
  while (const auto due = timers_.pop_expired(context.get_time())) {
    PendingCheck& pending = pending_[due->item];
    if (pending.timer_at != due->deadline) continue;
    pending.timer_at = kNever;
    if (pending.queued_acquisition == nullptr || pending.unanswered_count > 0) continue;
    if (try_decide_check(pending, context.get_time(), context, scratch_decision_))
      notify_listener(pending, context);
  }
  erase_stale_timeouts();
}

}  // namespace allot::agent
