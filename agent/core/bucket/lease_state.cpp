#include "agent/core/bucket/lease_state.h"

#include <algorithm>

#include "common/wire/shard.h"

namespace allot::agent {
namespace {

// The delay before the next lease request after a kUnavailable grant.
constexpr Duration kUnavailableRetryDelay = kReportInterval / 2;

// Shortens `interval` by up to an eighth, so that agents do not report in lockstep.
Duration apply_jitter(Duration interval, std::uint64_t seed, Time now) {
  const std::uint64_t random = hash_bytes({}, seed + now.time_since_epoch().count());
  return interval - interval * static_cast<std::int64_t>(random % 128) / 1024;
}

bool is_escrow_request(const PendingItem& item) {
  return item.token_request.mode == TokenRequest::Mode::kEscrow;
}

}  // namespace

RateFraction LeaseState::get_fallback_fraction(std::uint32_t fleet_size, Time now) const {
  if (fallback_fraction_ && now < fallback_expires_at_) return fallback_fraction_;
  return std::max(RateFraction(1), kFullRate / fleet_size);
}

Tokens LeaseState::release_unused_permits(Tokens used_permits) {
  const Tokens freed = std::max(Tokens(), bucket_.get_escrowed_tokens() - used_permits);
  bucket_.release_escrow(freed);
  // Under contention, this agent may not reuse permits beyond `max_leased_capacity_`.
  bucket_.trim_lease({}, std::max(Tokens(), max_leased_capacity_ - used_permits), {});
  return freed;
}

std::optional<TierId> LeaseState::add_pending_to_request(
    std::function_ref<bool(const PendingItem&)> is_stale) {
  if (request_in_flight_) return std::nullopt;
  std::size_t remaining_count = 0;
  for (const PendingItem& item : pending_items_) {
    if (is_stale(item)) continue;
    const bool fits = in_flight_items_.empty() || (item.tier == in_flight_items_[0].tier &&
                                                   in_flight_items_.size() < kMaxTokenRequests);
    (fits ? in_flight_items_.emplace_back() : pending_items_[remaining_count++]) = item;
  }
  pending_items_.resize(remaining_count);
  return in_flight_items_.empty() ? std::nullopt : std::optional(in_flight_items_[0].tier);
}

bool LeaseState::has_unreported_changes(bool is_hot) const {
  return report_due_ || bucket_.has_unreported_release() || (!is_hot && reported_hot_);
}

bool LeaseState::needs_request(const ReportInput& input) const {
  return has_pending_items() || !in_flight_items_.empty() ||
         input.now >= input.adjustments_due_at ||
         (input.is_hot && (request_due_ || input.now >= next_report_at_));
}

bool LeaseState::needs_report(const ReportInput& input) const {
  if (recalled_) return true;
  if (request_in_flight_) return false;
  return has_unreported_changes(input.is_hot) || has_pending_items() ||
         (input.now >= unavailable_until_ && needs_request(input));
}

Time LeaseState::get_next_request_time(const ReportInput& input) const {
  Time due_at = input.adjustments_due_at;
  if (input.is_hot) due_at = std::min(due_at, request_due_ ? input.now : next_report_at_);
  return std::max(due_at, unavailable_until_);
}

// Only called for a cold bucket. A change matters for as long as the coordinator counts the lease.
std::optional<Time> LeaseState::get_report_expiry(std::uint64_t acknowledged_sequence,
                                                  Duration ticket_ttl) const {
  if (report_sequence_ <= acknowledged_sequence && !has_unreported_changes(false) &&
      !bucket_.get_tokens())
    return std::nullopt;
  return reported_at_ + std::max(reported_hot_ ? kFallbackTtl : Duration(),
                                 add_drift_margin(kLeaseTtl + ticket_ttl));
}

BucketReport::Type LeaseState::get_report_type(const ReportInput& input) const {
  if (request_in_flight_) return BucketReport::Type::kReleaseWithRequestInFlight;
  const bool is_request =
      !in_flight_items_.empty() ||
      (input.now >= unavailable_until_ && (needs_request(input) || (recalled_ && input.is_hot)));
  return is_request ? BucketReport::Type::kLeaseRequest : BucketReport::Type::kRelease;
}

void LeaseState::write_report(BucketReport& report, std::uint64_t sequence,
                              LimitVersion limit_version, const ReportInput& input) {
  bucket_.write_report(report);
  report.recalled = std::exchange(recalled_, false);
  report.denied_count = std::exchange(denied_count_, 0);
  report.expects_refunds = expects_refunds_;
  report_due_ = false;
  reported_hot_ = input.is_hot;
  if (!reported_hot_) fallback_fraction_ = {};
  reported_at_ = input.now;
  report_sequence_ = sequence;
  if (report.type != BucketReport::Type::kLeaseRequest) return;
  for (const PendingItem& item : in_flight_items_)
    report.token_requests.push_back(item.token_request);
  request_in_flight_ = true;
  request_due_ = false;
  requested_at_ = input.now;
  requested_limit_ = limit_version;
  unspent_at_request_ = report.unspent_tokens;
}

bool LeaseState::is_valid_grant(const Grant& grant) const {
  if (!request_in_flight_) return false;
  if (grant.status != Grant::Status::kOk) return true;
  if (grant.retry_delays.size() != in_flight_items_.size()) return false;
  if (const auto& lease = grant.lease)
    return lease->increment.tokens <= lease->limit.to_scaled(lease->increment.capacity);
  return std::ranges::none_of(in_flight_items_, is_escrow_request);
}

void LeaseState::end_request(Grant::Status status, Time now) {
  request_in_flight_ = false;
  next_report_at_ = now + kReportInterval;
  bucket_.advance(now);
  if (status == Grant::Status::kOk) unavailable_until_ = {};
  if (status == Grant::Status::kUnavailable)
    next_report_at_ = unavailable_until_ = now + kUnavailableRetryDelay;
}

void LeaseState::apply_lease(const Grant& grant, const Lease& lease, PermitState& permits,
                             bool uses_permits, std::uint64_t jitter_seed, Time now) {
  bucket_.renew_lease(lease, requested_at_, now);
  permits.apply_lease(bucket_);
  for (std::size_t index = 0; index < in_flight_items_.size(); ++index) {
    const PendingItem& item = in_flight_items_[index];
    if (!is_escrow_request(item) || grant.retry_delays[index] != Duration()) continue;
    bucket_.add_escrowed_tokens(item.token_request.cost);
    if (uses_permits) permits.acquire_permits(item.token_request.cost);
  }
  bucket_.trim_lease(lease.max_leased_capacity, lease.max_leased_tokens, lease.max_leased_rate);
  max_leased_capacity_ = lease.max_leased_capacity;
  fallback_fraction_ = lease.fallback_fraction;
  fallback_expires_at_ = requested_at_ + kFallbackTtl;
  next_report_at_ =
      now + apply_jitter(std::min(lease.report_interval, kLeaseTtl / 2), jitter_seed, now);
}

void LeaseState::update_estimate(const Grant& grant, FleetEstimate& estimate,
                                 LimitVersion limit_version, bool uses_permits, Time now) {
  // The grant counts the leased tokens as reported, not what was spent or trimmed since.
  const Tokens counted =
      grant.lease
          ? unspent_at_request_ + grant.lease->limit.floor_tokens(grant.lease->increment.tokens)
          : Tokens();
  estimate.apply_grant(grant, counted - bucket_.get_released_tokens(), requested_at_, now);
  if (requested_limit_ != limit_version) estimate.clear_exhaustion();
  const Tokens exhausted_watermark(bucket_.get_rate() || uses_permits ? 0 : 1);
  low_watermark_ =
      estimate.is_exhausted(now) ? exhausted_watermark : (bucket_.get_tokens() + Tokens(1)) / 2;
}

void LeaseState::apply_recall(const Recall& recall, Time now) {
  bucket_.advance(now);
  recall.release_all ? bucket_.release_lease() : bucket_.release_tokens();
  recalled_ = true;
}

bool LeaseState::handle_new_session(std::uint64_t last_received_sequence, bool new_epoch) {
  if (new_epoch) bucket_.invalidate_lease();
  // The in-flight items go into the next request.
  pending_items_.insert(pending_items_.begin(), in_flight_items_.begin(), in_flight_items_.end());
  in_flight_items_.clear();
  request_in_flight_ = recalled_ = false;
  request_due_ = true;
  unavailable_until_ = {};
  return std::exchange(report_sequence_, 0) > last_received_sequence && !new_epoch;
}

}  // namespace allot::agent
