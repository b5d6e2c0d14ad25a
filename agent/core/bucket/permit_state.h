#pragma once

#include "agent/core/bucket/leased_bucket.h"

namespace allot::agent {

// The permits that tickets hold of one concurrency bucket, and those tickets' TTLs. A leased permit
// stays in the LeasedBucket's escrow while it is in use. Not thread-safe.
class PermitState {
 public:
  [[nodiscard]] Tokens get_used_permits() const { return used_permits_; }
  // The permits in use under no lease, which the coordinator may not be counting.
  [[nodiscard]] Tokens get_unleased_permits(const LeasedBucket& leased) const {
    return std::max(Tokens(), used_permits_ - leased.get_escrowed_tokens());
  }
  // The maximum TTL of the tickets issued so far and of the pending checks.
  [[nodiscard]] Duration get_ticket_ttl() const { return std::max(issued_ttl_, pending_ttl_); }
  // The maximum TTL that the coordinator is known to allow for.
  [[nodiscard]] Duration get_acknowledged_ttl() const { return acknowledged_ttl_; }

  void acquire_permits(Tokens count) { used_permits_ += count; }
  void release_permits(Tokens count) { used_permits_ -= count; }
  void record_ticket(Duration ttl) { issued_ttl_ = std::max(issued_ttl_, ttl); }
  void add_pending_check(Duration ttl) {
    ++pending_count_;
    pending_ttl_ = std::max(pending_ttl_, ttl);
  }
  // Returns true if that was the last, and the acknowledged TTL exceeds that of every ticket.
  bool remove_pending_check() {
    if (--pending_count_ > 0) return false;
    pending_ttl_ = {};
    return acknowledged_ttl_ > issued_ttl_;
  }

  // `report.type` must be set.
  void write_report(BucketReport& report, Tokens unleased_permits) {
    report.unleased_permits = unleased_permits;
    report.ticket_ttl = get_ticket_ttl();
    acknowledged_ttl_ = std::min(acknowledged_ttl_, report.ticket_ttl);
    // A grant covers no more than its request, or any report that was sent before it arrived.
    const bool is_request = report.type == BucketReport::Type::kLeaseRequest;
    requested_permits_ =
        is_request ? unleased_permits : std::min(requested_permits_, unleased_permits);
    requested_ttl_ = is_request ? report.ticket_ttl : std::min(requested_ttl_, report.ticket_ttl);
  }
  // Escrows the unleased permits that the renewed lease in `leased` covers.
  void apply_lease(LeasedBucket& leased) {
    leased.add_escrowed_tokens(std::min(requested_permits_, get_unleased_permits(leased)));
    acknowledged_ttl_ = requested_ttl_;
  }

 private:
  Tokens used_permits_;
  Duration issued_ttl_{};
  Duration pending_ttl_{};
  Duration acknowledged_ttl_{};
  std::uint32_t pending_count_ = 0;
  // What the lease request in flight covers.
  Tokens requested_permits_;
  Duration requested_ttl_{};
};

}  // namespace allot::agent
