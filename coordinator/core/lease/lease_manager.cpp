#include "coordinator/core/lease/lease_manager.h"

#include <algorithm>

#include "coordinator/core/lease/grant_builder.h"

namespace allot::coordinator {
namespace {

using namespace std::chrono_literals;

// Short enough that a check waiting on a dead lease holder is answered before its agent times out.
constexpr Duration kRecallTimeout = 150ms;

void record_denials(Bucket& bucket, std::int64_t count) {
  if (count > 0 && !bucket.id.key.empty())
    bucket.budget_state->top_denied.increment_key(bucket.id.key, Tokens(count));
}

bool has_spending(const BucketReport& report) {
  return std::ranges::any_of(report.adjustments, &Adjustment::has_spending);
}

bool needs_escrow(const BucketReport& request) {
  return std::ranges::any_of(request.token_requests, [](auto& token_request) {
    return token_request.mode == TokenRequest::Mode::kEscrow;
  });
}

// A recall costs one message per holder, so a recent one is repeated only if it may return more.
bool should_recall(const Bucket& bucket, const AgentLease* local_lease,
                   const BucketReport& request) {
  const TokenPool& pool = bucket.pool;
  if (pool.get_leased_capacity() == (local_lease != nullptr ? local_lease->capacity : Tokens()))
    return false;
  if (!bucket.recall.last_ended_at) return true;
  const bool uses_permits = pool.get_traits().uses_permits;
  const Duration elapsed = bucket.get_time() - *bucket.recall.last_ended_at;
  if (elapsed >= (uses_permits ? kReportInterval / 4 : kReportInterval)) return true;
  // Under contention every holder soon has a few tokens, so more holders mean rarer recalls.
  if (is_contended(bucket, request))
    return !uses_permits && elapsed >= 4ms * pool.get_hot_agent_count();
  return bucket.recall.leased_since_end || pool.get_leased_rate() ||
         (uses_permits && request.demand == 0);
}

}  // namespace

void LeaseManager::handle_report(BudgetState& budget_state, AgentState& agent,
                                 const BucketReport& report, ClockReading clock) {
  const bool is_request = report.type == BucketReport::Type::kLeaseRequest;
  if (is_request) ++request_count_;
  const TierId tier = budget_state.get_tier_id(report.tier);
  // The bucket will count as empty when the takeover ends, and the agent resends its adjustments.
  if ((shards_.taking_over & budget_state.state_lost_shards).contains(report.shard) &&
      !requires_persistence(budget_state.get_limit(report.bucket.key, tier))) {
    return outbox_.reject_request(agent.link, report, Grant::Status::kUnavailable);
  }
  BucketTable::Guard guard =
      buckets_.open_bucket(budget_state, report.bucket, report.shard, tier, clock);
  Bucket& bucket = *guard;
  if (!bucket.counted_as_key && !has_key_capacity(budget_state, report) &&
      buckets_.get_receipts().find(bucket.id).empty()) {
    guard.cancel();
    drop_adjustments(budget_state, agent, report);
    return outbox_.reject_request(agent.link, report, Grant::Status::kOverloaded);
  }
  apply_reported_lease(bucket, agent, report);
  TierSwitcher::roll_back_if_unspent(bucket);
  if (!report.adjustments.empty()) handle_adjustments(bucket, agent, report);
  record_denials(bucket, report.denied_count);
  if (is_request && is_unavailable(bucket, agent, report)) {
    outbox_.reject_request(agent.link, report, Grant::Status::kUnavailable);
  } else if (is_request) {
    handle_lease_request(bucket, agent, report, tier);
  }
  update_recall(bucket);
  schedule_lease_timer(bucket, agent.record.incarnation);
}

// Each coordinator has its shards' fraction of `max_keys`. Reported spending was already
// acknowledged to a client, so it may use twice that.
bool LeaseManager::has_key_capacity(const BudgetState& budget_state,
                                    const BucketReport& report) const {
  const Budget& budget = budget_state.get_budget();
  const std::int64_t max_keys =
      budget.max_keys * shards_.serving.size() * (has_spending(report) ? 2 : 1);
  return !budget.per_key || budget_state.key_count * kShardCount < max_keys;
}

void LeaseManager::apply_reported_lease(Bucket& bucket, AgentState& agent,
                                        const BucketReport& report) {
  TokenPool& pool = bucket.pool;
  const bool is_request = report.type == BucketReport::Type::kLeaseRequest;
  const bool adopting = report.unleased_permits && pool.get_traits().uses_permits;
  const AgentLease* lease = pool.find_lease(agent.record.incarnation);
  const AgentLease* recovered = pool.find_lease(kRecoveredLeaseHolder);
  if (recovered != nullptr && lease == nullptr &&
      registry_.may_hold_recovered_lease(agent, bucket.shard)) {
    // A ticket issued in an outage was never leased, and would free another agent's permit.
    const bool were_leased =
        adopting && bucket.budget_state->get_budget().on_outage == OutagePolicy::kDeny;
    pool.reconcile_recovered_lease(*recovered, report,
                                   were_leased ? report.unleased_permits : Tokens());
  }
  const bool needs_lease = is_request && report.demand > 0;
  if (lease == nullptr && !adopting && !needs_lease) return;
  if (lease == nullptr) lease = &pool.get_or_add_lease(agent.record.incarnation);
  const Tokens previous_capacity = lease->capacity;
  bucket.budget_state->counters.reclaimed_tokens +=
      pool.reclaim_released(*lease, report).to_double();
  if (report.recalled) {
    if (lease->recall_link == agent.link && bucket.recall.pending_reply_count > 0)
      --bucket.recall.pending_reply_count;
    pool.set_recall_link(*lease, 0);
  }
  if (!pool.get_traits().uses_permits) return;
  // After a crash, permits that a stale record counts would stay in use for a full ticket TTL.
  bucket.dirty |= lease->capacity != previous_capacity;
  // No ticket outlasts this. `ticket_ttl` decreases if a check with a longer one gets no ticket.
  const Time last_ticket_expiry =
      bucket.get_time() + add_drift_margin(kLeaseTtl) + add_drift_margin(report.ticket_ttl);
  pool.set_expiry(*lease,
                  adopting ? last_ticket_expiry : std::min(lease->expires_at, last_ticket_expiry));
  bucket.last_expiry = std::max(bucket.last_expiry, lease->expires_at);
}

bool LeaseManager::is_unavailable(const Bucket& bucket, const AgentState& agent,
                                  const BucketReport& request) const {
  if (shards_.taking_over.contains(bucket.shard) &&
      bucket.pool.get_leases().contains(kRecoveredLeaseHolder))
    return true;
  return committer_.is_failing() &&
         (bucket.should_persist() || (!agent.persisted && needs_escrow(request)));
}

void LeaseManager::handle_lease_request(Bucket& bucket, AgentState& agent,
                                        const BucketReport& request, TierId tier) {
  const Incarnation requester = agent.record.incarnation;
  const Tokens capacity = bucket.pool.get_limit().capacity;
  const Tokens tier_capacity = tier == bucket.tier || request.token_requests.empty()
                                   ? capacity
                                   : bucket.budget_state->get_limit(bucket.id.key, tier).capacity;
  const AgentLease* local_lease = bucket.pool.find_lease(requester);
  const Tokens tier_required = get_required_tokens(request, bucket, local_lease, tier_capacity);
  // The same amount, relative to the pool's available tokens under the bucket's tier.
  const Tokens required = tier_required ? tier_required + capacity - tier_capacity : Tokens();
  const bool is_insufficient = tier_required && required > bucket.pool.get_available_tokens();
  if (is_insufficient && !bucket.is_recalling() && should_recall(bucket, local_lease, request)) {
    recall_leases(bucket, requester, bucket.pool.get_available_tokens() < Tokens());
  }
  if (bucket.is_recalling() &&
      (is_insufficient || request.token_requests.empty() || bucket.recall.reset_pending)) {
    bucket.recall.required_tokens = std::min(kMaxSpent, bucket.recall.required_tokens + required);
    bucket.recall.pending_requests.push_back({agent.link, request});
  } else {
    send_grant(bucket, agent, request, {});
  }
}

void LeaseManager::send_grant(Bucket& bucket, AgentState& agent, const BucketReport& request,
                              GrantOptions options) {
  const BudgetState& budget_state = *bucket.budget_state;
  const Incarnation requester = agent.record.incarnation;
  std::optional<Bucket> preview;
  if (const TierId tier = bucket.budget_state->get_tier_id(request.tier);
      tier != bucket.tier && !request.token_requests.empty()) {
    preview = tier_switcher_.switch_if_spending(bucket, tier, request);
    if (!preview && !bucket.is_recalling()) recall_leases(bucket, requester, true);
  }
  const bool is_same_limit = request.generation == budget_state.get_generation() &&
                             budget_state.tiers.get_name(bucket.tier) == request.tier;
  const GrantContext context{
      .can_lease = agent.persisted && is_same_limit && !shards_.draining.contains(bucket.shard) &&
                   !bucket.is_recalling() && !options.has_pending_checks && !bucket.tier_rollback &&
                   budget_state.get_budget().enforcement == Enforcement::kLeased,
      .just_recalled = options.just_recalled,
      .fleet_size = registry_.get_fleet_size(),
      .fallback_unknown = registry_.get_unsynced_shards().contains(bucket.shard),
      .deadline = shards_.deadline};
  const AgentLease* lease = needs_escrow(request) ? &bucket.pool.get_or_add_lease(requester)
                                                  : bucket.pool.find_lease(requester);
  if (lease != nullptr && !lease->is_active() && !needs_escrow(request)) lease = nullptr;
  const Time previous_expiry = lease != nullptr && lease->capacity ? lease->expires_at : Time();
  Grant grant = preview ? build_preview_grant(bucket, *preview, agent, lease, request, context)
                        : build_grant(bucket, agent, lease, request, context);
  grant.coordinator_time += shards_[bucket.shard].clock_offset;
  record_denials(bucket, std::ranges::count_if(grant.retry_delays,
                                               [](Duration delay) { return delay != 0s; }));
  // Tickets issued under the previous lease may outlast this one.
  if (lease != nullptr)
    bucket.pool.set_expiry(*lease, std::max(lease->expires_at, previous_expiry));
  schedule_lease_timer(bucket, requester);
  if (!agent.persisted && needs_escrow(request) && !bucket.should_persist()) {
    return committer_.send_after_commit(agent.link, std::move(grant));
  }
  send_message(bucket, agent.link, std::move(grant));
}

void LeaseManager::send_message(Bucket& bucket, LinkId link, GroupCommitter::Message message) {
  if (bucket.should_persist()) {
    buckets_.write_record_if_dirty(bucket);
    committer_.send_after_commit(link, std::move(message));
  } else {
    outbox_.send_message(link, std::move(message));
  }
}

void LeaseManager::recall_leases(Bucket& bucket, Incarnation excluded_holder, bool release_all) {
  std::size_t recall_count = 0;
  for (const auto& [holder, lease] : bucket.pool.get_leases()) {
    const bool has_tokens = lease.capacity || (release_all && lease.rate);
    const AgentState* agent =
        holder == excluded_holder || !has_tokens ? nullptr : registry_.find(holder);
    // An agent that has not answered the previous recall is not waited for again.
    if (agent == nullptr || agent->link == 0 || lease.recall_link == agent->link) continue;
    bucket.pool.set_recall_link(lease, agent->link);
    send_message(bucket, agent->link, Recall{bucket.id, release_all});
    ++recall_count;
  }
  if (recall_count == 0) return;
  recall_count_ += recall_count;
  bucket.recall.pending_reply_count += recall_count;
  if (bucket.is_recalling()) return;
  bucket.recall.deadline = bucket.get_time() + kRecallTimeout;
  timers_.push(bucket.recall.deadline, {bucket.id});
}

void LeaseManager::update_recall(Bucket& bucket) {
  Bucket::RecallState& recall = bucket.recall;
  if (!bucket.is_recalling()) return;
  const bool is_finished = recall.pending_reply_count == 0 || bucket.get_time() >= recall.deadline;
  const bool is_sufficient = recall.required_tokens &&
                             recall.required_tokens <= bucket.pool.get_available_tokens() &&
                             !recall.reset_pending;
  if (!is_finished && !is_sufficient) return;
  std::vector<Bucket::PendingRequest> pending = std::exchange(recall.pending_requests, {});
  recall.required_tokens = {};
  if (is_finished && std::exchange(recall, {.last_ended_at = bucket.get_time()}).reset_pending) {
    bucket.pool.reset();
    bucket.dirty = true;
  }
  // Requests with pending checks are answered first.
  const auto without_checks = std::ranges::stable_partition(
      pending, [](auto& candidate) { return !candidate.request.token_requests.empty(); });
  if (!is_finished) {
    std::ranges::move(without_checks, std::back_inserter(recall.pending_requests));
    pending.erase(without_checks.begin(), without_checks.end());
  }
  for (std::size_t index = 0; index < pending.size(); ++index) {
    const GrantOptions options{is_finished, index + 1 < pending.size() &&
                                                !pending[index + 1].request.token_requests.empty()};
    if (AgentState* agent = registry_.find_by_link(pending[index].link))
      send_grant(bucket, *agent, pending[index].request, options);
  }
}

void LeaseManager::erase_budget(const BudgetState& budget_state, ClockReading clock) {
  for (const BucketId& id : buckets_.list_active_buckets(&budget_state, ShardSet::make_full())) {
    for (const auto& [link, request] : buckets_.find_active(id, clock)->recall.pending_requests)
      outbox_.reject_request(link, request, Grant::Status::kUnavailable);
  }
  buckets_.erase_budget(budget_state);
}

void LeaseManager::reset_bucket(Bucket& bucket) {
  bucket.pool.reset();
  bucket.dirty = true;
  bucket.depleted = false;
  recall_leases(bucket, kRecoveredLeaseHolder, true);
  bucket.recall.reset_pending = bucket.is_recalling();
}

// Schedules a timer while the lease is active or has extra fallback, and otherwise erases it.
void LeaseManager::schedule_lease_timer(Bucket& bucket, Incarnation holder) {
  const AgentLease* lease = bucket.pool.find_lease(holder);
  if (lease == nullptr) return;
  const Time fallback_expiry = lease->last_received_at + add_drift_margin(kFallbackTtl);
  if (!lease->is_active() && (!lease->extra_fallback || bucket.get_time() >= fallback_expiry)) {
    if (lease->recall_link != 0 && bucket.recall.pending_reply_count > 0)
      --bucket.recall.pending_reply_count;
    return bucket.pool.erase_lease(holder);
  }
  // At most 2 * kLeaseTtl ahead, or timers of settled tickets would accumulate for a ticket TTL.
  const Time deadline = lease->is_active()
                            ? std::min(lease->expires_at, bucket.get_time() + 2 * kLeaseTtl)
                            : fallback_expiry;
  if (deadline >= lease->timer_at) return;
  bucket.pool.set_timer(*lease, deadline);
  timers_.push(deadline, {bucket.id, holder});
}

void LeaseManager::expire_lease(Bucket& bucket, Incarnation holder) {
  const AgentLease* lease = bucket.pool.find_lease(holder);
  if (lease == nullptr) return;
  // A fixed window's unspent tokens expire with the window, so they do not count as lost.
  if (!bucket.pool.get_traits().has_calendar_windows ||
      bucket.get_time() >= lease->last_received_at + kLeaseTtl) {
    bucket.budget_state->counters.lost_tokens += lease->unspent_tokens.to_double();
  }
  bucket.pool.expire_lease(*lease);
  schedule_lease_timer(bucket, holder);
}

void LeaseManager::tick(ClockReading clock) {
  while (auto due = timers_.pop_expired(clock.now)) {
    const BucketTable::Guard bucket =
        buckets_.open_if_active(due->item.bucket, clock.with_time(due->deadline));
    if (!bucket) continue;
    const Incarnation holder = due->item.holder.value_or(kRecoveredLeaseHolder);
    const AgentLease* lease = due->item.holder ? bucket->pool.find_lease(holder) : nullptr;
    if (lease != nullptr && lease->timer_at == due->deadline) {
      bucket->pool.set_timer(*lease, kNever);
      if (lease->expires_at <= due->deadline) expire_lease(*bucket, holder);
      schedule_lease_timer(*bucket, holder);
    }
    update_recall(*bucket);
  }
}

void LeaseManager::recover_leases(const Bucket& bucket) {
  shards_[bucket.shard].recovered_buckets.push_back(bucket.id);
  recovered_lease_shards_ |= ShardSet::make_single(bucket.shard);
  expiry_pending_shards_ |= ShardSet::make_single(bucket.shard);
  timers_.push(bucket.pool.get_leases().at(kRecoveredLeaseHolder).timer_at,
               {bucket.id, kRecoveredLeaseHolder});
}

void LeaseManager::update_takeover(ClockReading clock) {
  for (const std::uint32_t shard : shards_.taking_over - registry_.get_live_unsynced_shards()) {
    shards_.taking_over -= ShardSet::make_single(shard);
    if (shards_[shard].state_lost) shards_[shard].assumed_empty_at = clock.now;
  }
  const ShardSet due = recovered_lease_shards_ & shards_.serving &
                       (expiry_pending_shards_ | registry_.get_synced_shards());
  for (const std::uint32_t shard : due - shards_.taking_over) expire_recovered_leases(shard, clock);
}

// Tickets outlast leases, so recovered permits are reclaimed only after every agent has reported.
void LeaseManager::expire_recovered_leases(std::uint32_t shard, ClockReading clock) {
  const bool all_reported = registry_.get_synced_shards().contains(shard);
  std::erase_if(shards_[shard].recovered_buckets, [&](const BucketId& id) {
    BucketTable::Guard bucket = buckets_.open_if_active(id, clock);
    if (!bucket) return true;
    if (bucket->pool.get_traits().uses_permits && !all_reported) {
      bucket.cancel();
      return false;
    }
    expire_lease(*bucket, kRecoveredLeaseHolder);
    return true;
  });
  expiry_pending_shards_ -= ShardSet::make_single(shard);
  if (shards_[shard].recovered_buckets.empty())
    recovered_lease_shards_ -= ShardSet::make_single(shard);
}

void LeaseManager::drain_shards(ShardSet shards, ClockReading clock) {
  shards_.draining |= shards;
  for (const BucketId& id : buckets_.list_active_buckets(nullptr, shards)) {
    const BucketTable::Guard bucket = buckets_.open_if_active(id, clock);
    for (const auto& [holder, lease] : bucket->pool.get_leases())
      bucket->pool.set_recall_link(lease, 0);
    recall_leases(*bucket, kRecoveredLeaseHolder, true);
  }
}

bool LeaseManager::is_drained(ShardSet shards, ClockReading clock) {
  return std::ranges::all_of(
      buckets_.list_active_buckets(nullptr, shards), [&](const BucketId& id) {
        const Bucket& bucket = *buckets_.find_active(id, clock);
        return !bucket.is_recalling() &&
               (bucket.pool.get_traits().uses_permits || !bucket.pool.is_leased());
      });
}

}  // namespace allot::coordinator
