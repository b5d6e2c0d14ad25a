#pragma once

#include "agent/core/check/check_processor.h"
#include "agent/core/link/shard_router.h"
#include "common/base/latency_histogram.h"

namespace allot::agent {

// Writes the buckets' reports into frames, and dispatches grants, recalls and receipts to the
// buckets. Not thread-safe.
class LeaseClient {
 public:
  LeaseClient(const Catalog& catalog, ShardRouter& router, BucketTable& buckets,
              CheckProcessor& checks, Ledger& ledger)
      : catalog_(catalog), router_(router), buckets_(buckets), checks_(checks), ledger_(ledger) {}

  void handle_frame(LinkId link, const CoordinatorFrame& frame, Time now);
  [[nodiscard]] bool has_output(LinkId link) const;
  void flush(LinkId link, Time now, std::function_ref<void(const AgentFrame&)> send);

  // Releases all leases, and then sends the shutdown frame.
  void begin_shutdown(Time now);
  [[nodiscard]] bool is_shutdown_complete() const;

  [[nodiscard]] const LatencyHistogram& get_lease_latencies() const { return lease_latencies_; }

 private:
  void apply_shard_map(LinkId link, Time now);
  // Returns false if a grant is invalid, or matches no lease request of the session's shards.
  bool handle_grants(std::span<const Grant> grants, const Session& session,
                     const AgentContext& context);
  bool handle_grant(const Grant& grant, ShardSet shards, const AgentContext& context);
  void handle_recall(const Recall& recall, ShardSet shards, const AgentContext& context);
  void handle_receipt(const Receipt& receipt, const AgentContext& context);
  // Adds one batch of the adjustments of earlier processes to their buckets.
  void attach_restored_items(const AgentContext& context);
  void reset_local_limiters(const BudgetState& budget_state, std::string_view key);
  // Adds up to half a frame of budget counter deltas, which are collected about once a second.
  // Returns the bytes added, as add_reports() does.
  std::size_t add_counter_deltas(Time now);
  void collect_counter_deltas();
  std::size_t add_reports(LinkId link, const AgentContext& context);
  [[nodiscard]] bool is_shutdown_frame_due(const Session& session) const;

  const Catalog& catalog_;
  ShardRouter& router_;
  BucketTable& buckets_;
  CheckProcessor& checks_;
  Ledger& ledger_;
  AgentFrame frame_;
  // Collected, but not yet sent.
  std::vector<BudgetCounterDelta> pending_deltas_;
  Time next_counter_report_at_;
  LatencyHistogram lease_latencies_;
  std::array<std::size_t, kShardCount> requests_in_flight_{};
  bool shutting_down_ = false;
};

}  // namespace allot::agent
