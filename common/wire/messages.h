#pragma once

#include <absl/container/inlined_vector.h>

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/budget/budget.h"
#include "common/wire/protocol_constants.h"

// The messages between the agent and coordinator cores. The codec rejects a frame with a negative
// or out-of-range number, so the cores never receive one.
namespace allot {

// Incremented by every catalog change. A budget's id is the generation that created it.
using Generation = std::uint64_t;
using BudgetId = std::uint64_t;
// Identifies one agent process.
using Incarnation = std::uint64_t;
// Identifies one ownership of a shard. Leases end with it. In a cluster, epochs increase.
using Epoch = std::uint64_t;
// Identifies a store and its restored copies. 0 means unknown: release 0.2.0 has no store ids.
using StoreId = std::uint64_t;

// The id of a store that release 0.2.0 created is odd. Only such a store can have backups and
// coordinators that lack its id.
constexpr bool is_migrated_store(StoreId id) { return id % 2 == 1; }

// The store that a catalog in memory came from. It decides which stores may replace that catalog.
struct StoreBinding {
  StoreId store_id = 0;
  bool has_budgets = false;  // Also true for budgets from a file, whose `store_id` is 0.
  Duration contact_age{};    // Since the last message from that store; may be kForever.
  bool operator==(const StoreBinding&) const = default;
};

struct BucketId {
  BudgetId budget = 0;
  std::string key;  // Empty for a shared budget.
  auto operator<=>(const BucketId&) const = default;
};

// Capacity, the tokens in it, and rate, moved between a pool and a leased bucket.
struct LeaseIncrement {
  Tokens capacity;
  ScaledTokens tokens;  // In the scale of the lease's limit.
  RateFraction rate;
  bool operator==(const LeaseIncrement&) const = default;
};

// One pending check in a lease request.
struct TokenRequest {
  enum class Mode : std::uint8_t {
    kDebit,   // The pool spends the cost itself.
    kEscrow,  // The cost is leased with its capacity, because the check may still be rolled back.
    kPeek,
  };
  Tokens cost;
  Tokens min_remaining;  // Tokens that must remain after the check.
  Mode mode = Mode::kDebit;
  bool operator==(const TokenRequest&) const = default;
};

struct Refund {
  Tokens tokens;
  Time spent_at;  // A Grant's `coordinator_time`, plus a lower bound on the time elapsed since.
  bool operator==(const Refund&) const = default;
};

// Identifies an adjustment until it is confirmed, also across restarts of either side.
struct AdjustmentId {
  Incarnation source = 0;      // The agent process that created it.
  std::uint64_t sequence = 0;  // Increases within that process, from 1. 0 requests no Receipt.
  auto operator<=>(const AdjustmentId&) const = default;
};

// Spending or refunds on one bucket, which the agent has already acknowledged to its callers. The
// agent resends it until it has the Receipt, and the coordinator applies it once.
struct Adjustment {
  AdjustmentId id;
  // The source's previous unconfirmed adjustment of the bucket, which must be applied first; or 0.
  std::uint64_t previous_sequence = 0;
  std::string tier;
  Tokens charge;                 // Already consumed, so it may cause debt.
  Tokens fallback_spent_tokens;  // Spent during an outage, and not yet expired.
  std::vector<Refund> refunds;

  [[nodiscard]] bool has_spending() const { return charge || fallback_spent_tokens; }
  bool operator==(const Adjustment&) const = default;
};

// Confirms that an adjustment is durable.
struct Receipt {
  AdjustmentId id;
  Time recorded_at;  // On the coordinator's clock, for Refund::spent_at.
  // The part of `fallback_spent_tokens` that did not fit, and so cannot be refunded.
  Tokens unrecorded_tokens;
  bool operator==(const Receipt&) const = default;
};

// An agent's message about one bucket. It states what remains leased rather than what is released,
// so the next report corrects a lost report or grant.
struct BucketReport {
  enum class Type : std::uint8_t {
    kLeaseRequest,  // Requires a Grant.
    kRelease,       // Gets no Grant.
    // Gets no Grant. An earlier lease request is in flight, and its grant is not counted here.
    kReleaseWithRequestInFlight,
  };
  Type type = Type::kLeaseRequest;
  BucketId bucket;
  std::uint32_t shard = 0;
  Generation generation = 0;
  std::uint32_t correlation_id = 0;  // Returned in the Grant.
  std::string tier;

  Tokens leased_capacity;        // The capacity that remains leased.
  Tokens unspent_tokens;         // The spendable tokens in `leased_capacity`.
  RateFraction rate;             // The rate that remains leased.
  ScaledTokens released_tokens;  // In the released capacity, in kCanonicalScale.
  bool recalled = false;         // This report answers a Recall.

  Tokens unleased_permits;  // Permits in use under no lease, to be counted again.
  Duration ticket_ttl{};  // The longest TTL of a concurrency ticket that is open or may be issued.

  double demand = 0;        // Tokens per second, including denials. 0 releases the lease.
  double typical_cost = 0;  // At least 1 if there is demand.

  absl::InlinedVector<TokenRequest, 1> token_requests;
  bool expects_refunds = false;  // Refunds may follow.
  std::vector<Adjustment> adjustments;
  std::uint32_t denied_count = 0;  // Checks that the agent denied locally since the last report.
  bool operator==(const BucketReport&) const = default;
};

// A lease's parameters, and the increment that it adds to the agent's leased bucket.
struct Lease {
  Limit limit;  // Defines the scale of `increment`.
  LeaseIncrement increment;
  Duration duration{};  // From when the lease request was sent.
  // The agent releases any excess over these bounds.
  Tokens max_leased_capacity;
  Tokens max_leased_tokens;
  RateFraction max_leased_rate;
  RateFraction fallback_fraction;  // 0 for an even split.
  Duration report_interval{};      // The time until the next report, if checks continue.
  bool operator==(const Lease&) const = default;
};

// Tells the agent to deny costs above `max_available_cost` locally for `duration`.
struct ExhaustionNotice {
  Tokens max_available_cost;
  Duration duration{};
  Tokens cost;             // The cost to which `retry_after` applies.
  Duration retry_after{};  // May be kForever.
  bool contended = false;  // The fleet may have tokens, but they are allocated to other agents.
  bool operator==(const ExhaustionNotice&) const = default;
};

// The reply to a lease request.
struct Grant {
  enum class Status : std::uint8_t {
    kOk,
    kUnavailable,  // Nothing can be granted temporarily, so on_outage applies.
    kOverloaded,   // The budget has max_keys other keys.
  };
  std::uint32_t correlation_id = 0;
  Status status = Status::kOk;
  // For each TokenRequest: 0 if it was allowed, else the delay until it could be; may be kForever.
  absl::InlinedVector<Duration, 1> retry_delays;
  Time coordinator_time;    // For Refund::spent_at.
  Tokens remaining;         // In the entire fleet.
  Tokens min_pool_tokens;   // The pool's expected minimum until the next report.
  Duration time_to_full{};  // May be kForever.
  std::optional<ExhaustionNotice> exhaustion;
  std::optional<Lease> lease;
  bool operator==(const Grant&) const = default;
};

// Requests the immediate release of leased tokens.
struct Recall {
  BucketId bucket;
  bool release_all = false;  // Also recalls unfilled capacity and rate.
  // If set, resets a local budget's bucket instead, or all of them if the key is empty. Needs no
  // reply.
  bool reset = false;
  bool operator==(const Recall&) const = default;
};

struct BudgetDelta {
  std::string name;
  BudgetId id = 0;
  Generation generation = 0;
  std::shared_ptr<const Budget> budget;  // Null deletes it, with its overrides.
};

struct OverrideDelta {
  std::string budget;
  std::string key;
  std::optional<LimitSpec> limit_spec;  // None deletes it.
};

using CatalogDelta = std::variant<BudgetDelta, OverrideDelta>;

struct Hello {
  std::uint32_t protocol_version = kProtocolVersion;
  Incarnation incarnation = 0;
  std::uint64_t session = 0;  // Increases per connection, so a delayed one cannot replace a newer.
  std::string name;           // At most kMaxNameBytes, like `version`.
  std::string version;
  std::uint64_t catalog_version = 0;  // The version of the catalog that the agent has, or 0.
  // True for a link that carries the shards of one cluster coordinator. The first link carries the
  // catalog, and in a cluster nothing else.
  bool is_shard_link = false;
  StoreBinding store;
  bool may_change_store = false;  // Set on the first link, once none of its URLs has accepted it.
  bool operator==(const Hello&) const = default;
};

// Shards that the sender serves on this link.
struct ShardRange {
  std::uint32_t first = 0;
  std::uint32_t count = 0;
  Epoch epoch = 0;
  bool operator==(const ShardRange&) const = default;
};

// One coordinator's part of a cluster's shard map. It is authoritative only for its own shards.
struct ShardMap {
  std::vector<ShardRange> shards;             // An omitted shard gets no more grants on this link.
  std::vector<std::string> coordinator_urls;  // Of all coordinators.
  bool operator==(const ShardMap&) const = default;
};

struct HelloAck {
  std::uint32_t protocol_version = kProtocolVersion;
  std::vector<ShardRange> shards;
  std::uint64_t last_sequence = 0;  // The last frame of this incarnation handled in this epoch.
  bool replaces_catalog = false;    // The full catalog follows, and replaces the agent's.
  StoreId store_id = 0;
  bool sends_receipts = true;
  bool operator==(const HelloAck&) const = default;
};

// An agent's decision counts for one budget since its previous delta. For monitoring only.
struct BudgetCounterDelta {
  BudgetId budget = 0;
  std::uint64_t allowed = 0;
  std::uint64_t denied = 0;
  std::uint64_t allowed_tokens = 0;
  std::uint64_t denied_tokens = 0;
  bool operator==(const BudgetCounterDelta&) const = default;
};

// A frame from an agent. Each is acknowledged, so an empty one is a ping.
struct AgentFrame {
  std::uint64_t sequence = 0;
  Epoch epoch = 0;             // The highest that the agent has received on this link.
  std::optional<Hello> hello;  // In the first frame, alone.
  std::vector<BucketReport> reports;
  std::vector<BudgetCounterDelta> counter_deltas;
  bool synced = false;  // All of the agent's leases on shards up to `epoch` have been reported.
  bool shutting_down = false;  // The agent has released all leases and is exiting.
  // No adjustment of one of these sources with a lower sequence will be sent again.
  std::vector<AdjustmentId> watermarks;
  bool operator==(const AgentFrame&) const = default;
};

// A frame from the coordinator. The fields are applied in declaration order.
struct CoordinatorFrame {
  std::string error;  // Why the link is being closed.
  std::optional<HelloAck> hello_ack;
  std::uint64_t acknowledged_sequence = 0;
  WallTime wall_time;
  std::uint32_t fleet_size = 0;
  std::vector<CatalogDelta> catalog_deltas;
  std::uint64_t catalog_version = 0;  // 0 while more catalog deltas follow.
  std::vector<Grant> grants;
  std::vector<Recall> recalls;
  std::optional<ShardMap> shard_map;
  std::vector<Receipt> receipts;
  // With `error`: the sender's store, which Hello::store excludes.
  StoreId mismatched_store_id = 0;
};

// Returns the error that both ends log when an agent may not change to a coordinator's store.
std::string format_store_mismatch(StoreId agent_store_id, StoreId coordinator_store_id);

}  // namespace allot
