#include "coordinator/api/cluster_usage_scan.h"

#include <nlohmann/json.hpp>

#include <format>

#include "common/process/clock.h"
#include "common/process/log.h"
#include "coordinator/api/apply_handler.h"

namespace allot::coordinator::api {
namespace {

constexpr Duration kScanRetryDelay = std::chrono::milliseconds(100);

// The coordinator has no buckets of a local budget, so it must assume that agents hold usage.
std::optional<std::string> explain_local_discard(const CatalogDiffBuilder& diff_builder,
                                                 const BudgetDiff& diff,
                                                 const BudgetState& budget_state) {
  if (budget_state.get_budget().enforcement != Enforcement::kLocal) return std::nullopt;
  auto reason = diff_builder.describe_discard(diff, budget_state, "", "");
  for (const auto& [tier, limit_spec] : budget_state.get_budget().tiers) {
    if (!reason) reason = diff_builder.describe_discard(diff, budget_state, "", tier);
  }
  return reason;
}

}  // namespace

bool LocalUsageScan::scan_batch() {
  constexpr int kMaxWorkPerCall = 512;
  const std::vector<BudgetDiff>& diffs = diff_builder_.get_diffs();
  for (int work = 0; work < kMaxWorkPerCall; ++work) {
    if (discards_.size() >= kMaxPageItems) return true;
    if (!pending_buckets_.empty()) {
      inspect_bucket(pending_buckets_.back());
      pending_buckets_.pop_back();
    } else if (diff_index_ < diffs.size()) {
      add_budget(diffs[diff_index_++]);
    } else {
      return !list_buckets();
    }
  }
  return false;
}

void LocalUsageScan::add_budget(const BudgetDiff& diff) {
  const Coordinator& core = runtime_.get_core();
  const BudgetState* budget_state = core.get_catalog().find(diff.name);
  if (!diff.may_discard_usage || budget_state == nullptr) return;
  if (const auto reason = explain_local_discard(diff_builder_, diff, *budget_state)) {
    discards_.emplace(diff.name, *reason + " discards any usage that agents hold");
    return;
  }
  if (budget_state->key_count == 0) return;
  candidates_.emplace(budget_state->id, &diff);
  const bool per_key = budget_state->get_budget().per_key;
  has_per_key_candidate_ |= per_key;
  pending_buckets_ = per_key ? core.list_active_buckets(*budget_state)
                             : std::vector<BucketId>{{.budget = budget_state->id}};
}

bool LocalUsageScan::list_buckets() {
  const Coordinator& core = runtime_.get_core();
  if (!has_per_key_candidate_ || candidates_.empty() || !idle_cursor_) return false;
  const auto is_candidate = [this](BudgetId id) { return candidates_.contains(id); };
  idle_cursor_ = core.list_idle_buckets(*idle_cursor_, is_candidate, pending_buckets_);
  if (idle_cursor_) return true;
  // A bucket may have been leased before the cursor reached it.
  for (const auto& [id, diff] : candidates_) {
    if (const BudgetState* budget_state = core.get_catalog().find(diff->name))
      pending_buckets_.append_range(core.list_active_buckets(*budget_state));
  }
  return true;
}

void LocalUsageScan::inspect_bucket(const BucketId& bucket) {
  const auto candidate = candidates_.find(bucket.budget);
  if (candidate == candidates_.end()) return;
  const BudgetDiff& diff = *candidate->second;
  const Coordinator& core = runtime_.get_core();
  const BudgetState* budget_state = core.get_catalog().find(diff.name);
  if (budget_state == nullptr || !core.get_shards().contains(budget_state->get_shard(bucket.key)))
    return;
  const Usage usage = runtime_.get_usage(*budget_state, bucket.key, std::nullopt);
  if (usage.used <= Tokens()) return;
  const auto reason = diff_builder_.describe_discard(diff, *budget_state, bucket.key, usage.tier);
  if (!reason) return;
  discards_.emplace(
      diff.name,
      std::format("{} discards recorded usage ({} used{})", *reason, usage.used.count(),
                  bucket.key.empty() ? "" : " by the key " + quote_untrusted(bucket.key)));
  candidates_.erase(candidate);
}

std::string ClusterUsageScan::Result::to_partial_result() const {
  nlohmann::json shards = nlohmann::json::array();
  for (const std::uint32_t shard : scanned_shards) shards.push_back(shard);
  return nlohmann::json{{"searched_shards", shards}, {"discards", discards}}.dump();
}

ClusterUsageScan::ClusterUsageScan(net::Loop& loop, CoordinatorRuntime& runtime,
                                   ClusterQueryExecutor& query_executor, Request request)
    : runtime_(runtime),
      query_executor_(query_executor),
      request_(std::move(request)),
      timer_(loop, [this] { local_scan_ ? advance_scan() : begin_attempt(); }) {}

void ClusterUsageScan::start(ResultCallback on_result) {
  on_result_ = std::move(on_result);
  retry_deadline_ = now() + kShardLookupTimeout;
  timer_.set_deadline(now());
}

void ClusterUsageScan::begin_attempt() {
  const ClusterTopology topology = query_executor_.get_topology();
  local_scan_.emplace(request_.diff_builder, runtime_, result_.discards);
  scan_session_id_ = topology.session_id;
  scan_shards_ = topology.served_shards;
  pending_scan_count_ = 1;
  const std::string target = std::format("{}?dry_run=true&prune={}", kApplyPath, request_.prune);
  for (const ClusterTopology::ShardOwner& owner : topology.owners) {
    if (owner.is_self || !request_.queries_peers) continue;
    ++pending_scan_count_;
    query_executor_.get_upload_pool().send_request(
        owner.url, target, request_.token, request_.file,
        [this](const auto& response) { handle_response(response); });
  }
  advance_scan();
}

void ClusterUsageScan::advance_scan() {
  const ClusterTopology topology = query_executor_.get_topology();
  scan_shards_ =
      topology.session_id == scan_session_id_ ? scan_shards_ & topology.served_shards : ShardSet();
  if (!local_scan_.value().scan_batch()) return timer_.set_deadline(now());
  local_scan_.reset();
  result_.scanned_shards |= scan_shards_;
  finish_partial_scan();
}

void ClusterUsageScan::handle_response(const PeerClientPool::PeerResponse& response) {
  const auto parse = [&](const std::string& body) {
    const auto partial_result = nlohmann::json::parse(body);
    result_.discards.merge(partial_result.at("discards").get<DiscardReasons>());
    for (const std::uint32_t shard : partial_result.at("searched_shards")) {
      if (shard < kShardCount) result_.scanned_shards |= ShardSet::make_single(shard);
    }
  };
  const auto parsed = response.parse_body(parse, "without its usage; is it an older release?");
  if (!parsed) result_.peer_error = parsed.error();
  finish_partial_scan();
}

// Retries if shards are missing, because a migrating shard briefly has no owner.
void ClusterUsageScan::finish_partial_scan() {
  if (--pending_scan_count_ > 0) return;
  const bool is_conclusive =
      result_.scanned_shards == ShardSet::make_full() || !result_.discards.empty();
  if (request_.queries_peers && !is_conclusive && now() < retry_deadline_)
    return timer_.set_deadline(now() + kScanRetryDelay);
  std::exchange(on_result_, nullptr)(std::move(result_));
}

}  // namespace allot::coordinator::api
