#pragma once

#include <string>
#include <vector>

#include "common/wire/messages.h"

// The status that the core reports to operators.
namespace allot::coordinator {

struct AgentStatus {
  Incarnation incarnation = 0;
  std::string name;
  std::string version;
  bool connected = false;
  Duration idle_duration{};
};

struct Usage {
  struct Holder {
    std::string agent;
    Tokens leased_capacity;
    Tokens unspent_tokens;
    double per_second = 0;  // The leased rate.
    double demand = 0;      // Tokens per second.
    Duration expires_in{};
    Duration age{};  // Since it last reported.
  };
  std::string key;
  std::string tier;
  Limit limit;
  Tokens used;  // Above the capacity when in debt.
  Tokens remaining;
  Tokens leased;            // Unspent tokens on lease, as last reported; part of `remaining`.
  Duration time_to_full{};  // May be kForever.
  Duration retry_after{};   // Until there is one token; may be kForever.
  std::vector<Holder> holders;
};

struct CoordinatorTotals {
  std::size_t agent_count = 0;  // Connected.
  std::size_t lost_agent_count = 0;
  std::size_t key_count = 0;
  std::uint64_t lease_request_count = 0;
  std::uint64_t recall_count = 0;
};

// Spending on new keys that was not recorded, because their budget had 2 * `max_keys` keys.
struct DroppedSpending {
  double tokens = 0;   // In all budgets.
  std::string budget;  // The last one affected.
};

struct BudgetCounters {
  double reclaimed_tokens = 0;       // Released unspent.
  double lost_tokens = 0;            // Unspent in leases that expired.
  double fallback_spent_tokens = 0;  // Charged for spending during outages.
  double dropped_tokens = 0;         // See DroppedSpending.
  // The fleet's checks, which the agents report about once a second.
  double allowed = 0;
  double denied = 0;
  double allowed_tokens = 0;
  double denied_tokens = 0;
};

}  // namespace allot::coordinator
