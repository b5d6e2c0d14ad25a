#pragma once

#include <limits>

#include "agent/core/bucket/bucket_state.h"
#include "agent/core/check.h"

// The tokens that a check needs from one bucket: evaluating, committing and rolling back.
namespace allot::agent {

enum class TokenSource : std::uint8_t {
  kNone,  // Unlimited, or denied by a shadow budget.
  kLeasedBucket,
  kEscrow,  // Leased tokens, held while the check waits for its other acquisitions.
  kPool,    // The coordinator has debited its pool.
  kFallback,
  kLocal,
};

struct Acquisition {
  enum class State : std::uint8_t {
    kUndecided,  // It needs the coordinator.
    kAllowedTentative,
    kDeniedTentative,
    kAllowedFinal,  // Granted or escrowed, so it is not evaluated again.
    kDeniedFinal,   // Denied by the coordinator, so it is not evaluated again.
  };
  BucketState* bucket = nullptr;
  TierId tier = 0;
  Tokens cost;
  Tokens min_remaining;
  State state = State::kUndecided;
  TokenSource source = TokenSource::kNone;
  bool records_debt = false;  // Set if any of its items has it.
  bool waited = false;
  bool crosses_low_watermark = false;  // Spending it triggers an early lease request.
  bool cost_deducted = false;          // `decision.remaining` excludes `cost`.
  bool timed_out = false;              // No further grant is expected.
  bool requests_permits = false;       // It is a pending check of the bucket's PermitState.
  std::uint32_t lease_generation = 0;  // Of the lease under which it was escrowed.
  Time spent_at;  // On the coordinator's clock, or the agent's for the local limiter.
  ItemDecision decision;

  // What the fleet must have for it to be allowed.
  [[nodiscard]] Tokens get_required_tokens() const { return cost + min_remaining; }
  [[nodiscard]] bool is_undecided() const { return state == State::kUndecided; }
  [[nodiscard]] bool is_final() const {
    return state == State::kAllowedFinal || state == State::kDeniedFinal;
  }
  [[nodiscard]] bool is_denied() const {
    return state == State::kDeniedTentative || state == State::kDeniedFinal;
  }
  [[nodiscard]] bool denies_check() const { return is_denied() && !decision.shadow; }
};

struct CheckParameters {
  bool peek = false;
  bool reserve = false;  // An allowed check gets a ticket, so refunds may follow.
  Duration ticket_ttl{};
  // A check queues behind the waiting checks that have a lower sequence.
  std::uint64_t arrival_sequence = std::numeric_limits<std::uint64_t>::max();
  bool can_wait = false;
};

inline ItemDecision make_item_decision(const BudgetState& budget_state, const Limit& limit) {
  return {.budget = budget_state.name,
          .shadow = budget_state.budget->shadow,
          .limit = limit.tokens,
          .period = limit.period,
          .month_zone = limit.monthly ? std::optional(limit.time_zone) : std::nullopt};
}
inline ItemDecision make_item_decision(const BucketState& bucket) {
  return make_item_decision(*bucket.budget_state, bucket.get_limit());
}
void set_remaining(ItemDecision& item_decision, const BucketState& bucket, Tokens remaining,
                   Time now);

// Sets the state, source and decision from local state, without spending. The state stays
// kUndecided if only the coordinator can decide. The bucket's limit must be current.
void evaluate_acquisition(Acquisition& acquisition, const CheckParameters& parameters,
                          const AgentContext& context);
void deny_acquisition(Acquisition& acquisition, DenyReason reason, Duration retry_after,
                      const AgentContext& context);

// Stops other checks from spending the leased tokens that `acquisition` was allowed.
void escrow_acquisition(Acquisition& acquisition, Time now);
// Applies a grant's result for one TokenRequest. A `wait` of zero means that it was granted.
void apply_grant_result(Acquisition& acquisition, TokenRequest::Mode mode, Duration wait,
                        Time spent_at, const AgentContext& context);
void commit_acquisition(Acquisition& acquisition, const CheckParameters& parameters,
                        const AgentContext& context);
// Refunds what the pool paid for `acquisition`, or releases its escrow.
void roll_back_acquisition(Acquisition& acquisition, const AgentContext& context);

}  // namespace allot::agent
