#include "coordinator/api/cluster_query_executor.h"

#include <algorithm>
#include <format>

#include "common/process/clock.h"

namespace allot::coordinator::api {
namespace {

constexpr Duration kShardLookupRetryDelay = std::chrono::milliseconds(50);

[[noreturn]] void throw_usage_unavailable(std::string_view reason) {
  throw Problem(kUnavailable, "this bucket's usage is not known now: {}", reason);
}

std::string make_local_result(const ClusterTopology& topology,
                              const ClusterQueryExecutor::QuerySpec& spec) {
  const ShardSet shards = topology.served_shards;
  return make_partial_result(topology.session_id, shards, spec.serialize_local(shards));
}

}  // namespace

ClusterTopology ClusterQueryExecutor::get_topology() const {
  const std::string& self_url = query_pool_.get_self_url();
  const ShardSet all_shards = ShardSet::make_full();
  const auto membership = runtime_.get_membership();
  if (!membership) return {.served_shards = all_shards, .owners = {{self_url, all_shards, true}}};
  ClusterTopology topology{
      .clustered = true,
      .store_connected = membership->connected,
      .session_id = membership->session_id,
      .served_shards = membership->connected ? runtime_.get_core().get_shards() : ShardSet(),
      .unowned_shards = all_shards};
  const ClusterState& state = membership->cluster_state;
  for (const std::string& url : get_live_urls(state)) {
    ShardSet shards;
    for (const ShardAssignment& assignment : state.assignments) {
      if (is_served(state, assignment) &&
          find_member_session(state, assignment.session_id)->url == url)
        shards |= to_shard_set(assignment);
    }
    topology.owners.push_back({url, shards, url == self_url});
    topology.unowned_shards -= shards;
  }
  return topology;
}

void ClusterQueryExecutor::execute_query(RequestContext& context, QuerySpec spec) {
  const ClusterTopology topology = get_topology();
  if (context.request.get_header(kPartialResultHeader).count > 0)
    return send_json(context.exchange, make_local_result(topology, spec));
  if (!topology.clustered || (spec.owner_only && topology.served_shards.contains(*spec.shard)))
    return send_json(context.exchange, spec.serialize_local(topology.served_shards));
  if (queries_.size() >= kMaxClusterQueries) {
    throw Problem(kOverloaded, "{} requests are waiting for other coordinators; try again",
                  kMaxClusterQueries);
  }
  const auto query = queries_.emplace(queries_.end());
  query->spec = std::move(spec);
  query->target = std::format("{}?{}", context.request.path, context.request.query);
  query->token = context.request.get_bearer_token();
  query->reply = context.exchange.defer();
  query->deadline = now() + kShardLookupTimeout;
  query->retry_timer.emplace(loop_, [this, query] {
    run_step(query, [&] {
      begin_attempt(query);
      return true;
    });
  });
  query->retry_timer->set_deadline(now());
}

void ClusterQueryExecutor::run_step(QueryIterator query, std::function_ref<bool()> step) {
  bool is_pending = false;
  with_problem_response(query->reply, [&] { is_pending = step(); });
  if (!is_pending) queries_.erase(query);
}

void ClusterQueryExecutor::begin_attempt(QueryIterator query) {
  const ClusterTopology topology = get_topology();
  const QuerySpec& spec = query->spec;
  query->local_result = make_local_result(topology, spec);
  if (spec.shard && !topology.store_connected)
    throw_usage_unavailable(runtime_.get_not_ready_reason());
  query->responses.clear();
  query->request_count = 0;
  for (const ClusterTopology::ShardOwner& owner : topology.owners) {
    if (owner.is_self || (spec.owner_only && !owner.shards.contains(*spec.shard))) continue;
    ++query->request_count;
    query_pool_.send_request(owner.url, query->target, query->token, std::nullopt,
                             [this, query](PeerClientPool::PeerResponse response) {
                               query->responses.push_back(std::move(response));
                               merge_if_complete(query);
                             });
  }
  merge_if_complete(query);
}

// The loop does not access `query` while merge_worker_ reads it.
void ClusterQueryExecutor::merge_if_complete(QueryIterator query) {
  if (query->responses.size() < query->request_count) return;
  std::ranges::sort(query->responses, {}, &PeerClientPool::PeerResponse::url);
  merge_worker_.post([this, query] {
    MergedResult result = merge_results(query->local_result, query->responses, !query->spec.shard);
    loop_.post([this, query, merged = std::move(result)] {
      run_step(query, [&] { return respond_or_retry(*query, merged); });
    });
  });
}

bool ClusterQueryExecutor::respond_or_retry(ClusterQuery& query, const MergedResult& merged) {
  if (!query.spec.shard || merged.has_bucket) {
    send_json(query.reply, merged.body);
    return false;
  }
  const ClusterTopology topology = get_topology();
  const auto owner = std::ranges::find_if(topology.owners, [&](const auto& candidate) {
    return candidate.shards.contains(*query.spec.shard);
  });
  const bool has_owner = owner != topology.owners.end();
  if (has_owner && merged.errors_by_url.contains(owner->url))
    throw_usage_unavailable(merged.errors_by_url.at(owner->url));
  if (now() >= query.deadline) {
    if (!has_owner) throw_usage_unavailable("its shard has no owner");
    throw_usage_unavailable(
        std::format("the coordinator at {} is not serving its shard yet", owner->url));
  }
  query.retry_timer->set_deadline(now() + kShardLookupRetryDelay);
  return true;
}

}  // namespace allot::coordinator::api
