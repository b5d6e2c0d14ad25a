#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include "coordinator/api/cluster_query_executor.h"
#include "coordinator/runtime/catalog_diff_builder.h"

namespace allot::coordinator::api {

// Maps the name of each budget whose usage a file would discard to a message with the reason and
// one affected bucket. Holds about kMaxPageItems budgets at most.
using DiscardReasons = std::map<std::string, std::string, std::less<>>;

// Searches this coordinator's buckets, in batches, for usage that a catalog diff would discard. The
// catalog may change between calls.
class LocalUsageScan {
 public:
  // Adds its results to `discards`. All arguments must outlive it.
  LocalUsageScan(const CatalogDiffBuilder& diff_builder, CoordinatorRuntime& runtime,
                 DiscardReasons& discards)
      : diff_builder_(diff_builder), runtime_(runtime), discards_(discards) {}

  // Returns true once the scan is complete.
  bool scan_batch();

 private:
  void add_budget(const BudgetDiff& diff);
  void inspect_bucket(const BucketId& bucket);
  // Returns false if no bucket is left to list.
  bool list_buckets();

  const CatalogDiffBuilder& diff_builder_;
  CoordinatorRuntime& runtime_;
  DiscardReasons& discards_;
  std::size_t diff_index_ = 0;
  // The budgets in which no discarded usage has been found yet.
  boost::unordered_flat_map<BudgetId, const BudgetDiff*> candidates_;
  std::vector<BucketId> pending_buckets_;
  bool has_per_key_candidate_ = false;
  std::optional<std::size_t> idle_cursor_ = 0;
};

// Finds the usage that a file would discard, in all shards. Each peer receives the file as a dry
// run with kPartialResultHeader, and replies with the result for its shards. Used on the loop.
class ClusterUsageScan {
 public:
  struct Request {
    const CatalogDiffBuilder& diff_builder;  // Must be finished, and outlive the scan.
    bool queries_peers = false;
    bool prune = false;
    http::SharedBody file;
    std::string token;
  };
  struct Result {
    DiscardReasons discards;
    ShardSet scanned_shards;
    std::string peer_error;  // The error of the last peer that failed, if any.

    // Returns the response body for the peer that requested the scan.
    [[nodiscard]] std::string to_partial_result() const;
  };
  using ResultCallback = std::move_only_function<void(Result)>;

  ClusterUsageScan(net::Loop& loop, CoordinatorRuntime& runtime,
                   ClusterQueryExecutor& query_executor, Request request);
  // `on_result` runs later, on the loop, and may destroy this object.
  void start(ResultCallback on_result);

 private:
  void begin_attempt();
  void advance_scan();
  void handle_response(const PeerClientPool::PeerResponse& response);
  void finish_partial_scan();

  CoordinatorRuntime& runtime_;
  ClusterQueryExecutor& query_executor_;
  Request request_;
  ResultCallback on_result_;
  Time retry_deadline_;
  net::Timer timer_;
  std::optional<LocalUsageScan> local_scan_;
  MemberSessionId scan_session_id_ = 0;
  ShardSet scan_shards_;  // The shards served locally throughout the scan.
  std::size_t pending_scan_count_ = 0;
  Result result_;
};

}  // namespace allot::coordinator::api
