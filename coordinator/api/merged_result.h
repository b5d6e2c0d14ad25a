#pragma once

#include <span>

#include "coordinator/api/peer_client_pool.h"
#include "coordinator/runtime/coordinator_runtime.h"

// Merges the coordinators' partial results for the overview, or for a budget's usage. Thread-safe.
namespace allot::coordinator::api {

// Wraps the local `result` with the session id and shard count that it covers.
std::string make_partial_result(MemberSessionId session_id, ShardSet shards,
                                std::string_view result);

struct MergedResult {
  // The result for the cluster. Its `basis` changes whenever the counters are summed over another
  // set of member sessions. If it is incomplete, it has `partial` and `gaps`.
  std::string body;
  bool has_bucket = false;
  std::map<std::string, std::string> errors_by_url;  // The peers that gave no partial result.
};

// With `needs_all_shards`, the result is incomplete unless the partial results cover every shard.
MergedResult merge_results(const std::string& local_result,
                           std::span<const PeerClientPool::PeerResponse> responses,
                           bool needs_all_shards);

}  // namespace allot::coordinator::api
