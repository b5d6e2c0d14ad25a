#pragma once

#include "coordinator/core/bucket/bucket.h"
#include "coordinator/core/session/agent_registry.h"

// Builds the grant for one lease request from the current state of the pool.
namespace allot::coordinator {

struct GrantContext {
  bool can_lease = false;  // Target tokens and rate may be leased, beyond what pending checks need.
  bool just_recalled = false;  // The other agents have released all that they can.
  std::uint32_t fleet_size = 1;
  bool fallback_unknown = false;  // A previous owner may have granted fallback fractions.
  Time deadline = kNever;         // The ownership deadline, which no lease may outlast.
};

// Returns the tokens that the pool needs for `request`: one typical cost for a hot agent with no
// pending check. `capacity` is that of the request's tier.
Tokens get_required_tokens(const BucketReport& request, const Bucket& bucket,
                           const AgentLease* agent_lease, Tokens capacity);

// Whether hot agents should get only their fractions of the rate, and deny the excess locally.
bool is_contended(const Bucket& bucket, const BucketReport& request);

// Debits `request.token_requests` in order, and renews `agent_lease` unless it is null.
Grant build_grant(Bucket& bucket, AgentState& agent, const AgentLease* agent_lease,
                  const BucketReport& request, const GrantContext& context);
// Answers a `request` that spends nothing and names another tier. `preview` is a copy of `bucket`
// under that tier.
Grant build_preview_grant(Bucket& bucket, Bucket& preview, AgentState& agent,
                          const AgentLease* agent_lease, const BucketReport& request,
                          const GrantContext& context);

}  // namespace allot::coordinator
