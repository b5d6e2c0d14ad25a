#pragma once

#include <list>

#include "coordinator/api/merged_result.h"
#include "coordinator/api/request_context.h"

namespace allot::coordinator::api {

// The maximum number of queries that wait for peers. Further ones get a 503.
inline constexpr std::size_t kMaxClusterQueries = 256;
// How long a query is retried while its shard migrates.
inline constexpr Duration kShardLookupTimeout = std::chrono::milliseconds(1500);

// Shard ownership, as last seen by this coordinator. A standalone one is a cluster of one.
struct ClusterTopology {
  struct ShardOwner {
    std::string url;
    ShardSet shards;
    bool is_self = false;
  };

  bool clustered = false;
  bool store_connected = true;  // If false, `owners` may be stale.
  MemberSessionId session_id = 0;
  ShardSet served_shards;          // Loaded and served by this coordinator.
  ShardSet unowned_shards;         // Not owned by a live coordinator.
  std::vector<ShardOwner> owners;  // Sorted by URL.
};

// Serves read requests by scatter-gather over the cluster's coordinators. Runs on the loop, and
// merges the partial results on a worker thread.
class ClusterQueryExecutor {
 public:
  struct QuerySpec {
    // Serializes this coordinator's partial result. May throw a Problem.
    std::function<std::string(ShardSet served_shards)> serialize_local;
    std::optional<std::uint32_t> shard;  // The shard of the bucket that the result must contain.
    bool owner_only = false;             // Only the owner of `shard` contributes to the result.
  };

  ClusterQueryExecutor(net::Loop& loop, const CoordinatorRuntime& runtime,
                       PeerClientPool::Settings settings)
      : loop_(loop),
        runtime_(runtime),
        query_pool_(loop, settings),
        upload_pool_(loop, std::move(settings)) {}

  [[nodiscard]] ClusterTopology get_topology() const;
  void execute_query(RequestContext& context, QuerySpec spec);
  // Separate connections, so that sending a large budgets file delays no other request.
  PeerClientPool& get_upload_pool() { return upload_pool_; }

 private:
  struct ClusterQuery {
    QuerySpec spec;
    std::string target;
    std::string token;
    http::DeferredReply reply;
    Time deadline;
    std::optional<net::Timer> retry_timer;
    // The state of the current attempt.
    std::string local_result;
    std::vector<PeerClientPool::PeerResponse> responses;
    std::size_t request_count = 0;
  };
  using QueryIterator = std::list<ClusterQuery>::iterator;

  // Runs `step`, and erases `query` if it returns false or throws a Problem.
  void run_step(QueryIterator query, std::function_ref<bool()> step);
  void begin_attempt(QueryIterator query);
  void merge_if_complete(QueryIterator query);
  bool respond_or_retry(ClusterQuery& query, const MergedResult& merged);

  net::Loop& loop_;
  const CoordinatorRuntime& runtime_;
  std::list<ClusterQuery> queries_;
  PeerClientPool query_pool_;
  PeerClientPool upload_pool_;
  net::Worker merge_worker_;
};

}  // namespace allot::coordinator::api
