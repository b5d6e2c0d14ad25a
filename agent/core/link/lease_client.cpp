#include "agent/core/link/lease_client.h"

#include <algorithm>

namespace allot::agent {
namespace {

// An upper bound on the encoded size of `report`.
std::size_t estimate_report_bytes(const BucketReport& report) {
  std::size_t bytes =
      192 + report.bucket.key.size() + report.tier.size() + 32 * report.token_requests.size();
  for (const Adjustment& adjustment : report.adjustments)
    bytes += 80 + adjustment.tier.size() + 32 * adjustment.refunds.size();
  return bytes;
}

// As much of the record's fallback spending as still counts under `limit`.
Tokens get_unexpired_spending(const LedgerRecord& record, const Limit& limit, WallTime now) {
  LocalLimiter limiter(limit, {Time(record.updated_at.time_since_epoch())});
  limiter.advance(kFullRate, {Time(record.updated_at.time_since_epoch())});
  limiter.spend(record.adjustment.fallback_spent_tokens);
  limiter.advance(kFullRate, {Time(now.time_since_epoch())});
  return limiter.get_spent_tokens();
}

}  // namespace

void LeaseClient::handle_frame(LinkId link, const CoordinatorFrame& frame, Time now) {
  const Session& session = router_.get_session(link);
  const bool was_open = session.is_open();
  const ShardSet suspected_shards = session.is_up() ? ShardSet() : session.shards;
  if (!router_.handle_frame(link, frame, now)) return;
  const AgentContext context = router_.make_context(now);
  if (!handle_grants(frame.grants, session, context))
    return router_.close(link, "received a grant that matches no lease request");
  for (const Recall& recall : frame.recalls) handle_recall(recall, session.shards, context);
  for (const Receipt& receipt : frame.receipts) handle_receipt(receipt, context);
  if (suspected_shards)
    buckets_.for_each(suspected_shards,
                      [&](BucketState& bucket) { buckets_.reschedule_bucket(bucket, context); });
  if (frame.shard_map || !was_open) apply_shard_map(link, now);
  if (router_.get_session(kCatalogLink).is_open()) attach_restored_items(router_.make_context(now));
}

void LeaseClient::handle_receipt(const Receipt& receipt, const AgentContext& context) {
  const Ledger::Item item = ledger_.find(receipt.id);
  if (!item || !item->sealed) return;
  BucketState& bucket = *buckets_.find_by_index(item->bucket_index);
  bucket.handle_receipt(*item, receipt);
  buckets_.reschedule_or_evict_bucket(bucket, context);
}

// Each batch causes receipts, whose frame triggers the next call.
void LeaseClient::attach_restored_items(const AgentContext& context) {
  constexpr int kMaxBatchSize = 4096;
  for (int count = 0; count < kMaxBatchSize; ++count) {
    const Ledger::Item item = ledger_.take_restored();
    if (!item) return;
    LedgerRecord& record = item->record;
    const std::shared_ptr<BudgetState>& budget_state = catalog_.find(record.budget);
    if (!budget_state || (record.budget_id != 0 && record.budget_id != budget_state->id) ||
        budget_state->budget->per_key == record.key.empty()) {
      ledger_.erase(*item);
      continue;
    }
    BucketState& bucket = buckets_.find_or_add(budget_state, record.key);
    const auto guard = buckets_.reschedule_on_exit(bucket, context);
    const Limit limit = resolve_limit(*budget_state->budget, budget_state->overrides, record.key,
                                      record.adjustment.tier);
    record.adjustment.fallback_spent_tokens =
        get_unexpired_spending(record, limit, context.clock.get_wall_time());
    item->bucket_index = bucket.index;
    bucket.adjustments.add(item);
  }
}

void LeaseClient::apply_shard_map(LinkId link, Time now) {
  const ShardRouter::AcquiredShards acquired = router_.apply_shard_map(link, now);
  if (!acquired.shards) return;
  Session& session = router_.get_session(link);
  session.syncing = true;
  const AgentContext context = router_.make_context(now);
  for (const std::uint32_t shard : acquired.shards) requests_in_flight_[shard] = 0;
  buckets_.for_each(acquired.shards, [&](BucketState& bucket) {
    const auto guard = buckets_.reschedule_on_exit(bucket, context);
    bucket.handle_new_session(session.get_hello_ack().last_sequence,
                              acquired.new_epoch_shards.contains(bucket.shard));
  });
}

// Prefetches a bucket some grants ahead, and its pending check once the bucket is in the CPU cache.
bool LeaseClient::handle_grants(std::span<const Grant> grants, const Session& session,
                                const AgentContext& context) {
  constexpr std::size_t kPrefetchDistance = 2;
  for (; !grants.empty(); grants = grants.subspan(1)) {
    if (grants.size() > 2 * kPrefetchDistance) {
      buckets_.prefetch_bucket(grants[2 * kPrefetchDistance].correlation_id / kShardCount);
      if (const BucketState* upcoming =
              buckets_.find_by_index(grants[kPrefetchDistance].correlation_id / kShardCount))
        checks_.prefetch_pending_check(*upcoming);
    }
    if (session.superseded_shards.contains(grants.front().correlation_id % kShardCount)) continue;
    if (!handle_grant(grants.front(), session.shards, context)) return false;
  }
  return true;
}

bool LeaseClient::handle_grant(const Grant& grant, ShardSet shards, const AgentContext& context) {
  BucketState* bucket = buckets_.find_by_index(grant.correlation_id / kShardCount);
  if (bucket == nullptr || bucket->get_correlation_id() != grant.correlation_id ||
      !shards.contains(bucket->shard) || !bucket->lease.is_valid_grant(grant))
    return false;
  --requests_in_flight_[bucket->shard];
  lease_latencies_.record(context.get_time() - bucket->lease.get_request_time());
  bucket->apply_grant(grant, context);
  checks_.handle_grant(*bucket, grant, context);
  buckets_.reschedule_or_evict_bucket(*bucket, context);
  return true;
}

void LeaseClient::handle_recall(const Recall& recall, ShardSet shards,
                                const AgentContext& context) {
  const std::shared_ptr<BudgetState>& budget_state = catalog_.find(recall.bucket.budget);
  if (!budget_state) return;
  if (recall.reset) return reset_local_limiters(*budget_state, recall.bucket.key);
  if (!shards.contains(compute_shard(budget_state->shard_seed, recall.bucket.key))) return;
  // The coordinator needs a report even if the agent has no lease.
  BucketState& bucket = buckets_.find_or_add(budget_state, recall.bucket.key);
  const auto guard = buckets_.reschedule_on_exit(bucket, context);
  bucket.apply_recall(recall, context);
}

void LeaseClient::reset_local_limiters(const BudgetState& budget_state, std::string_view key) {
  if (BucketState* bucket = buckets_.find(budget_state, key)) bucket->reset_local_limiter();
  if (!key.empty() || !budget_state.budget->per_key) return;
  buckets_.for_each(ShardSet::make_full(), [&](BucketState& bucket) {
    if (bucket.budget_state.get() == &budget_state) bucket.reset_local_limiter();
  });
}

// Waits for every shard, since one with a pending report may still move to this link.
bool LeaseClient::is_shutdown_frame_due(const Session& session) const {
  if (!shutting_down_ || session.shutdown_sequence) return false;
  const ShardSet connected_shards = router_.make_context({}).connected_shards;
  if (buckets_.has_reports(connected_shards) || ledger_.has_items(connected_shards)) return false;
  std::size_t request_count = 0;
  for (const std::uint32_t shard : connected_shards) request_count += requests_in_flight_[shard];
  return request_count == 0;
}

bool LeaseClient::has_output(LinkId link) const {
  const Session& session = router_.get_session(link);
  if (session.shutdown_sequence) return false;
  return session.is_frame_requested() ||
         (session.is_up() && session.has_capacity() &&
          (buckets_.has_reports(session.shards) || session.syncing ||
           is_shutdown_frame_due(session) || (link == kCatalogLink && !pending_deltas_.empty())));
}

std::size_t LeaseClient::add_counter_deltas(Time now) {
  constexpr std::size_t kDeltaBytes = 56;
  constexpr std::size_t kMaxDeltasPerFrame = kTargetFrameBytes / 2 / kDeltaBytes;
  if (pending_deltas_.empty() && now >= next_counter_report_at_) {
    next_counter_report_at_ = now + std::chrono::seconds(1) - kReportInterval / 2;
    collect_counter_deltas();
  }
  const std::size_t batch_size = std::min(pending_deltas_.size(), kMaxDeltasPerFrame);
  frame_.counter_deltas.append_range(std::span(pending_deltas_).last(batch_size));
  pending_deltas_.resize(pending_deltas_.size() - batch_size);
  return batch_size * kDeltaBytes;
}

void LeaseClient::collect_counter_deltas() {
  for (const auto& [name, budget_state] : catalog_.get_budgets()) {
    const BudgetCounters& counters = budget_state->counters;
    BudgetCounterDelta total{budget_state->id, counters.allowed, counters.shadow_denied,
                             counters.get_spent_tokens(), counters.denied_tokens};
    for (const auto& denied : counters.denied) total.denied += denied;
    const BudgetCounterDelta& reported = budget_state->reported_counts;
    if (total.allowed == reported.allowed && total.denied == reported.denied &&
        total.allowed_tokens == reported.allowed_tokens)
      continue;
    pending_deltas_.push_back({total.budget, total.allowed - reported.allowed,
                               total.denied - reported.denied,
                               total.allowed_tokens - reported.allowed_tokens,
                               total.denied_tokens - reported.denied_tokens});
    budget_state->reported_counts = total;
  }
}

std::size_t LeaseClient::add_reports(LinkId link, const AgentContext& context) {
  const ShardSet shards = router_.get_session(link).shards;
  std::size_t bytes = link == kCatalogLink ? add_counter_deltas(context.get_time()) : 0;
  while (bytes < kTargetFrameBytes) {
    BucketState* bucket = buckets_.pop_report_queue(shards);
    if (bucket == nullptr) break;
    const auto guard = buckets_.reschedule_on_exit(*bucket, context);
    if (!bucket->needs_report(context)) continue;
    checks_.add_pending_to_request(*bucket, context);
    BucketReport& report = frame_.reports.emplace_back();
    bucket->write_report(report, frame_.sequence, context);
    if (report.type == BucketReport::Type::kLeaseRequest) ++requests_in_flight_[bucket->shard];
    bytes += estimate_report_bytes(report);
  }
  return bytes;
}

void LeaseClient::flush(LinkId link, Time now, std::function_ref<void(const AgentFrame&)> send) {
  Session& session = router_.get_session(link);
  while (has_output(link)) {
    session.begin_frame(frame_);
    frame_.sequence = router_.allocate_sequence();
    const bool reporting = session.is_up() && session.has_capacity();
    const std::size_t bytes = reporting ? add_reports(link, router_.make_context(now)) : 0;
    if (reporting && !buckets_.has_reports(session.shards))
      frame_.synced = std::exchange(session.syncing, false);
    ledger_.get_watermarks(frame_.watermarks);
    frame_.shutting_down = reporting && is_shutdown_frame_due(session);
    if (frame_.shutting_down) session.shutdown_sequence = frame_.sequence;
    session.record_sent_frame(frame_, bytes, now);
    send(frame_);
  }
}

void LeaseClient::begin_shutdown(Time now) {
  shutting_down_ = true;
  const AgentContext context = router_.make_context(now);
  buckets_.for_each(ShardSet::make_full(), [&](BucketState& bucket) {
    const auto guard = buckets_.reschedule_on_exit(bucket, context);
    bucket.demand.mark_cold();
  });
}

bool LeaseClient::is_shutdown_complete() const {
  for (LinkId link = 0; link < router_.get_urls().size(); ++link) {
    const Session& session = router_.get_session(link);
    const bool acknowledged = session.shutdown_sequence &&
                              session.get_acknowledged_sequence() >= *session.shutdown_sequence;
    if (session.is_open() && !acknowledged) return false;
  }
  return shutting_down_;
}

}  // namespace allot::agent
