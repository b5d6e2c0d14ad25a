#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include "common/meter/metered_bucket.h"
#include "common/wire/messages.h"
#include "coordinator/core/lease/allocation.h"

namespace allot::coordinator {

// The holder of the one lease that represents all leases of a previous owner.
inline constexpr Incarnation kRecoveredLeaseHolder = 0;

// The coordinator's record of one agent's lease. Only TokenPool writes it.
struct AgentLease {
  Tokens capacity;
  Tokens unspent_tokens;  // As last reported, plus the tokens leased since.
  RateFraction rate;
  // The pool's charge for `rate`, which exceeds `rate` after the limit is lowered.
  RateFraction accounted_rate;
  bool stale = false;    // Granted under a previous limit.
  bool clamped = false;  // Stale, and the burst has been lowered since.
  double demand = 0;
  RateFraction extra_fallback;  // The maximum it may assume above the even fraction.

  // What the last grant added, for a report that was sent before that grant arrived.
  Tokens capacity_in_flight;
  RateFraction rate_in_flight;
  Time expires_at;
  Time granted_at;
  Time demand_changed_at;
  Time timer_at = kNever;
  Time last_received_at;
  RateFraction granted_extra_fallback;  // In the last grant.
  std::uint64_t recall_link = 0;        // The link on which a recall is unanswered, or 0.

  [[nodiscard]] bool is_active() const { return capacity || rate || demand > 0; }
};

// One bucket's meter and leases. Capacity and rate only move between the pool and a lease, so their
// totals never exceed the limit's. All methods act as of the last advance_time(). Not thread-safe.
class TokenPool : private MeteredBucket {
 public:
  using LeaseMap = boost::unordered_flat_map<Incarnation, AgentLease>;

  using MeteredBucket::get_clock;
  using MeteredBucket::get_limit;
  using MeteredBucket::has_history_since;
  using MeteredBucket::MeteredBucket;

  void advance_time(ClockReading clock) {
    advance(clock, std::max(RateFraction(), kFullRate - accounted_rate_));
  }
  [[nodiscard]] KindTraits get_traits() const { return allot::get_traits(get_limit().kind); }
  [[nodiscard]] const MeterState& get_meter_state() const { return get_state(); }
  // Whether the state is the same as a new one. A sliding window's samples fix the phase of its
  // periods, even once their weight rounds to 0.
  [[nodiscard]] bool is_unused() const {
    return get_state().empty() && (!get_traits().is_sliding || get_state().spend_samples.empty());
  }
  MeterState take_meter_state() { return std::move(get_state()); }
  // Negative in debt.
  [[nodiscard]] Tokens get_available_tokens() const {
    return get_limit().capacity - leased_capacity_ - get_spent_tokens();
  }
  // Includes the unspent leased tokens.
  [[nodiscard]] Tokens get_fleet_tokens() const { return get_available_tokens() + unspent_tokens_; }
  [[nodiscard]] Tokens get_leased_capacity() const { return leased_capacity_; }
  [[nodiscard]] RateFraction get_leased_rate() const { return accounted_rate_; }
  [[nodiscard]] bool is_leased() const { return leased_capacity_ || accounted_rate_; }
  [[nodiscard]] RateFraction get_extra_fallback() const { return extra_fallback_; }
  [[nodiscard]] double get_demand() const {
    return static_cast<double>(scaled_demand_) / kDemandScale;
  }
  [[nodiscard]] std::int64_t get_hot_agent_count() const { return hot_agent_count_; }
  // Returns the time until the fleet has `amount`, if `spent_on_lease` leased tokens were spent.
  [[nodiscard]] Duration compute_refill_time(Tokens amount, Tokens spent_on_lease) const;

  void spend(Tokens amount);
  // A token bucket may have refilled at up to `max_per_second` since the spend, under another tier.
  void refund(const Refund& refund, double max_per_second = 0);
  // Returns whether this call started the history that refunds need.
  bool enable_refund_history();
  void reset();
  // With `clamp`, which is for catalog changes, a token bucket's spending is clamped to a lowered
  // burst, or restored under a raised one.
  void apply_limit_change(const Limit& limit, bool clamp);
  // Requires !is_leased().
  void assign_meter_state(const Limit& limit, MeterState state);
  // Increases with every change to the limit or the meter state, except refill.
  [[nodiscard]] std::uint32_t get_change_count() const { return change_count_; }

  [[nodiscard]] const LeaseMap& get_leases() const { return leases_; }
  // Returns null if `holder` has no lease.
  [[nodiscard]] const AgentLease* find_lease(Incarnation holder) const {
    const auto found = leases_.find(holder);
    return found == leases_.end() ? nullptr : &found->second;
  }
  // Invalidates references to the other leases.
  const AgentLease& get_or_add_lease(Incarnation holder) { return leases_[holder]; }
  // Adds the lease of kRecoveredLeaseHolder, with the full rate if the kind has one.
  void add_recovered_lease(Tokens capacity, Time expires_at);
  // The lease must be inactive.
  void erase_lease(Incarnation holder);

  // In the remaining methods, `lease` must belong to this pool.

  // Reclaims all that `report` no longer lists as held. Returns the unspent tokens reclaimed.
  Tokens reclaim_released(const AgentLease& lease, const BucketReport& report);
  // Subtracts `report.released_tokens` and `adopted` permits from the recovered `lease`.
  void reconcile_recovered_lease(const AgentLease& lease, const BucketReport& report,
                                 Tokens adopted);
  // Reclaims the entire lease as spent, because the agent may have spent it.
  void expire_lease(const AgentLease& lease);
  // Leases as much of `target` as is available. `escrowed` tokens do not count towards it.
  LeaseIncrement grow_lease(const AgentLease& lease, const AllocationTarget& target,
                            Tokens escrowed);
  // Leases `cost` tokens, which must be available, for one check.
  void escrow_tokens(const AgentLease& lease, Tokens cost);
  void grant_extra_fallback(const AgentLease& lease, RateFraction fraction);
  void set_expiry(const AgentLease& lease, Time time) { get_mutable(lease).expires_at = time; }
  void set_timer(const AgentLease& lease, Time time) { get_mutable(lease).timer_at = time; }
  void set_recall_link(const AgentLease& lease, std::uint64_t link) {
    get_mutable(lease).recall_link = link;
  }

 private:
  static constexpr double kDemandScale = 1024;

  // Every lease is a non-const element of `leases_`. The cast saves a second hash lookup.
  AgentLease& get_mutable(const AgentLease& lease) { return const_cast<AgentLease&>(lease); }
  // Calls `modify` with a mutable `lease`, and keeps the totals consistent with it.
  template <class Modify>
  void update_lease(const AgentLease& lease, Modify modify) {
    update_totals(lease, -1);
    modify(get_mutable(lease));
    update_totals(lease, 1);
  }
  void update_totals(const AgentLease& lease, int sign);
  void shrink_lease(AgentLease& lease, Tokens capacity, RateFraction rate, ScaledTokens returned);

  LeaseMap leases_;
  Tokens leased_capacity_;
  Tokens unspent_tokens_;
  Tokens clampable_tokens_;
  RateFraction accounted_rate_;
  RateFraction extra_fallback_;
  __int128 scaled_demand_ = 0;  // An integer, so that updates accumulate no rounding error.
  std::int64_t hot_agent_count_ = 0;
  std::uint32_t change_count_ = 0;
};

}  // namespace allot::coordinator
