#pragma once

#include <inplace_vector>
#include <optional>
#include <span>
#include <string_view>

#include "common/meter/limit.h"

// The requests that frontends pass to the agent, and their results.
namespace allot::agent {

inline constexpr std::size_t kMaxCheckItems = 16;
inline constexpr Duration kMaxWait = std::chrono::seconds(60);
inline constexpr Duration kDefaultTicketTtl = std::chrono::minutes(10);

// One bucket that a check spends from.
struct CheckItem {
  std::string_view budget;
  std::string_view key;  // Empty for none; at most kMaxKeyBytes.
  std::string_view tier;
  Tokens cost{1};        // 1 to kMaxTokens.
  Tokens min_remaining;  // 0 to kMaxTokens.
  // If on_outage allows `cost`, it is recorded as a charge, and so is not capped at what remains.
  bool records_debt = false;
};

// The frontend validates the ranges. The strings need only outlive the call.
struct Check {
  std::span<const CheckItem> items;  // 1 to kMaxCheckItems, allowed together or not at all.
  bool peek = false;
  bool reserve = false;
  Duration max_wait{};                      // Up to kMaxWait.
  Duration ticket_ttl = kDefaultTicketTtl;  // Up to kMaxTicketTtl.

  // Whether it only spends, from one bucket.
  [[nodiscard]] bool is_simple_check() const {
    return items.size() == 1 && !items[0].min_remaining && !peek && !reserve;
  }
};

enum class DenyReason : std::uint8_t { kNone, kExhausted, kTooLarge, kOutage, kOverloaded };

// Why a request could not be decided at all.
enum class CheckError : std::uint8_t {
  kNone,
  kNotReady,  // The agent has no catalog yet.
  kUnknownBudget,
  kUnknownTier,
  kMissingKey,
  kUnknownTicket,
  kWrongKind,    // A charge or refund on a concurrency budget.
  kMissingCost,  // A ticket was settled with no cost, or one cost for several budgets.
  kNotOnTicket,  // A cost names a budget that the ticket does not hold.
  kOverloaded,
};

// The decision for one CheckItem. Limits and counts are for the whole fleet.
struct ItemDecision {
  std::string_view budget;
  // Also set for a shadow budget that would have denied the check.
  DenyReason reason = DenyReason::kNone;
  bool shadow = false;
  bool degraded = false;
  Tokens limit;
  Duration period{};
  Tokens remaining;
  Duration retry_after{};      // If denied; kForever if waiting cannot help.
  Duration time_until_full{};  // May be kForever.
  // Set if the windows are calendar months in this zone. `period` is then their maximum length.
  std::optional<absl::TimeZone> month_zone;
  // False if the check was denied before this bucket was read. `remaining` and `time_until_full`
  // are then unknown.
  bool has_counts = true;

  [[nodiscard]] bool denies_check() const { return reason != DenyReason::kNone && !shadow; }
};

// Whether a reply describes `a` rather than `b`. In order of priority: the denial with the longest
// wait, the enforced budget with least remaining, and the shadow budget with least remaining.
inline bool has_reply_priority(const ItemDecision& a, const ItemDecision& b) {
  if (a.denies_check() != b.denies_check()) return a.denies_check();
  if (a.denies_check()) return a.retry_after > b.retry_after;
  return a.shadow != b.shadow ? b.shadow : a.remaining < b.remaining;
}

// `id` is predictable, so the runtime signs a ticket before a client sees it.
struct Ticket {
  std::uint64_t id = 0;
  Time expires_at;
};

// Its strings belong to the Agent, and are valid until the next call on it.
struct Decision {
  CheckError error = CheckError::kNone;
  // With `error`: the budget concerned, if any. No other field is then set.
  std::string_view failed_budget_name;

  bool allowed = false;
  bool degraded = false;
  bool shadow_denied = false;
  std::optional<Ticket> ticket;
  std::inplace_vector<ItemDecision, kMaxCheckItems> items;  // In the order of Check::items.
  // The index of the first of `items` in the order of has_reply_priority().
  std::size_t primary_item_index = 0;

  // Clears everything but `allowed`, which it sets to `allow`.
  void reset(bool allow) {
    error = CheckError::kNone;
    allowed = allow;
    degraded = shadow_denied = false;
    ticket.reset();
    items.clear();
    primary_item_index = 0;
  }
};

// Locates a bucket, so that later checks need no lookup. A stale handle is safe to use.
struct BucketHandle {
  std::uint64_t instance_id = 0;  // 0 for a null handle.
  std::uint32_t index = 0;
  std::uint32_t budget_version = 0;
  std::uint32_t tier = 0;
  std::uint32_t stripe = 0;
  bool operator==(const BucketHandle&) const = default;
};

// The decision for a simple check that was allowed.
struct FastPathResult {
  Tokens limit;
  Tokens remaining;
};

// The actual cost of a ticket on one budget. An empty `budget` means the ticket's only one.
struct ActualCost {
  std::string_view budget;
  Tokens cost;  // 0 to kMaxTokens.
};

// Identifies a suspended check. The driver chooses it, and keeps it unique until the check is
// decided or cancelled.
using RequestId = std::uint64_t;

// Receives the decision of each suspended check, from inside a call on the Agent. It must not call
// the Agent.
class DecisionListener {
 public:
  virtual ~DecisionListener() = default;
  virtual void handle_decision(RequestId request_id, const Decision& decision) = 0;
};

inline constexpr std::size_t kStripeCount = 64;

// The locks that protect buckets on the fast path. `stripes` is a bit mask, locked lowest bit
// first.
class StripeLocks {
 public:
  virtual ~StripeLocks() = default;
  virtual void lock(std::uint64_t stripes) = 0;
  virtual void unlock(std::uint64_t stripes) = 0;
};

}  // namespace allot::agent
