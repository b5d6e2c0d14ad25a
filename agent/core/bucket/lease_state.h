#pragma once

#include <functional>
#include <span>

#include "agent/core/bucket/fleet_estimate.h"
#include "agent/core/bucket/permit_state.h"

namespace allot::agent {

// The maximum time that a check waits for the coordinator.
inline constexpr Duration kCoordinatorTimeout = std::chrono::milliseconds(270);

// One acquisition of a suspended check. It is stale once the check's `attempt_id` has changed.
struct PendingItem {
  std::uint32_t check_index = 0;
  std::uint32_t attempt_id = 0;
  std::uint32_t acquisition_index = 0;
  TierId tier = 0;
  TokenRequest token_request;
};

using PendingItemList = absl::InlinedVector<PendingItem, 1>;

// One bucket's side of the lease protocol: the leased tokens, when to report, and the lease request
// in flight, of which there is at most one. Not thread-safe.
class LeaseState {
 public:
  // The rest of the bucket's state, as far as it decides when to report.
  struct ReportInput {
    bool is_hot = false;
    Time adjustments_due_at;
    Time now;
  };
  // Identifies the limit that a lease request was sent under.
  struct LimitVersion {
    std::uint32_t budget_version = 0;
    TierId tier = 0;
    bool operator==(const LimitVersion&) const = default;
  };

  LeasedBucket& get_bucket() { return bucket_; }
  [[nodiscard]] const LeasedBucket& get_bucket() const { return bucket_; }
  // Whether the tokens were leased under the bucket's current limit.
  [[nodiscard]] bool is_usable() const { return usable_; }
  void update_usability(bool is_leased, const Limit& limit) {
    usable_ = is_leased && bucket_.get_limit() == limit;
  }
  [[nodiscard]] Tokens get_usable_tokens() const {
    return usable_ ? bucket_.get_tokens() : Tokens();
  }
  // Whether spending `cost` of the leased `tokens` triggers an early lease request.
  [[nodiscard]] bool crosses_low_watermark(Tokens tokens, Tokens cost) const {
    return tokens >= low_watermark_ && tokens - cost < low_watermark_;
  }
  // Whether the last grant was kUnavailable, or the request in flight has timed out.
  [[nodiscard]] bool is_unavailable(Time now) const {
    return now < unavailable_until_ ||
           (request_in_flight_ && now >= requested_at_ + kCoordinatorTimeout);
  }
  // The fraction that the last lease assigned, or else an equal one for each of `fleet_size`
  // agents.
  [[nodiscard]] RateFraction get_fallback_fraction(std::uint32_t fleet_size, Time now) const;
  // Takes out of escrow the permits beyond `used_permits`, and returns their count.
  Tokens release_unused_permits(Tokens used_permits);

  [[nodiscard]] bool is_request_in_flight() const { return request_in_flight_; }
  [[nodiscard]] bool is_recalled() const { return recalled_; }
  [[nodiscard]] bool is_reported_hot() const { return reported_hot_; }
  [[nodiscard]] bool expects_refunds() const { return expects_refunds_; }
  [[nodiscard]] Time get_request_time() const { return requested_at_; }
  [[nodiscard]] Time get_report_time() const { return reported_at_; }
  void schedule_request() { request_due_ = true; }
  void schedule_report() { report_due_ = true; }
  void enable_refunds() { expects_refunds_ = true; }
  // Counts a check that was denied without a lease request.
  void record_local_denial() { ++denied_count_; }
  // Discards the exhaustion notice of the grant in flight.
  void invalidate_request() { requested_limit_ = {}; }

  // Pending items wait for the next lease request. In-flight items are in the current one.
  [[nodiscard]] bool has_pending_items() const { return !pending_items_.empty(); }
  [[nodiscard]] std::span<const PendingItem> get_in_flight_items() const {
    return in_flight_items_;
  }
  void add_pending_item(const PendingItem& item) { pending_items_.push_back(item); }
  PendingItemList take_pending_items() { return take_items(pending_items_); }
  PendingItemList take_in_flight_items() { return take_items(in_flight_items_); }
  // Moves up to kMaxTokenRequests pending items of one tier into the next lease request, and drops
  // the stale ones. Returns that tier, or none if no item was added to a new request.
  std::optional<TierId> add_pending_to_request(
      std::function_ref<bool(const PendingItem&)> is_stale);

  [[nodiscard]] bool needs_report(const ReportInput& input) const;
  [[nodiscard]] Time get_next_request_time(const ReportInput& input) const;
  // Returns until when the bucket must be kept for changes that the coordinator may have missed.
  [[nodiscard]] std::optional<Time> get_report_expiry(std::uint64_t acknowledged_sequence,
                                                      Duration ticket_ttl) const;
  [[nodiscard]] BucketReport::Type get_report_type(const ReportInput& input) const;
  // `report.type` must be set. `sequence` is the frame's.
  void write_report(BucketReport& report, std::uint64_t sequence, LimitVersion limit_version,
                    const ReportInput& input);

  // Whether `grant` is a well-formed response to the request in flight.
  [[nodiscard]] bool is_valid_grant(const Grant& grant) const;
  // The steps of handling a grant, in order. The last two are only for kOk.
  void end_request(Grant::Status status, Time now);
  void apply_lease(const Grant& grant, const Lease& lease, PermitState& permits, bool uses_permits,
                   std::uint64_t jitter_seed, Time now);
  void update_estimate(const Grant& grant, FleetEstimate& estimate, LimitVersion limit_version,
                       bool uses_permits, Time now);
  void apply_recall(const Recall& recall, Time now);
  // Returns whether the last report was lost. See BucketState::handle_new_session().
  bool handle_new_session(std::uint64_t last_received_sequence, bool new_epoch);

 private:
  static PendingItemList take_items(PendingItemList& items) {
    PendingItemList taken = items;
    items.clear();
    return taken;
  }

  [[nodiscard]] bool has_unreported_changes(bool is_hot) const;
  [[nodiscard]] bool needs_request(const ReportInput& input) const;

  LeasedBucket bucket_;
  Tokens low_watermark_;
  bool usable_ = false;
  bool request_in_flight_ = false;
  bool request_due_ = false;
  bool report_due_ = false;
  bool recalled_ = false;
  bool reported_hot_ = false;
  bool expects_refunds_ = false;
  Time unavailable_until_;
  Time requested_at_;
  LimitVersion requested_limit_;
  Tokens unspent_at_request_;
  PendingItemList in_flight_items_;
  PendingItemList pending_items_;
  Time next_report_at_;
  Time reported_at_;
  std::uint64_t report_sequence_ = 0;
  std::uint32_t denied_count_ = 0;  // Since the last report.
  Tokens max_leased_capacity_;
  RateFraction fallback_fraction_;
  Time fallback_expires_at_;
};

}  // namespace allot::agent
