#include "coordinator/api/merged_result.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <format>
#include <set>

namespace allot::coordinator::api {
namespace {

using Json = nlohmann::ordered_json;

// The sum stays an integer while it fits in an int64.
void add_number(Json& sum, const Json& addend) {
  const double total = sum.get<double>() + addend.get<double>();
  sum = total < 0x1p63 ? Json(static_cast<std::int64_t>(total)) : Json(total);
}

void add_counts(Json& merged, const Json& partial) {
  if (merged.contains("live_keys")) add_number(merged["live_keys"], partial.at("live_keys"));
  if (!merged.contains("counts")) return;
  for (const auto& [name, count] : partial.at("counts").items()) {
    if (merged["counts"].contains(name)) add_number(merged["counts"][name], count);
  }
}

const Json& get_exact_key(const Json& item) {
  return item.at(item.contains("key_escaped") ? "key_escaped" : "key");
}

// Keeps the keys with the greatest `count_field`. A key whose shard migrated may be in both lists.
void merge_top_keys(Json& list, const Json& addend, const char* count_field, bool is_additive) {
  for (const Json& item : addend) {
    const auto existing = std::find_if(list.begin(), list.end(), [&](const Json& other) {
      return get_exact_key(other) == get_exact_key(item);
    });
    if (existing == list.end()) {
      list.push_back(item);
    } else if (is_additive) {
      add_number(existing->at(count_field), item.at(count_field));
    }
  }
  auto& items = list.get_ref<Json::array_t&>();
  std::ranges::stable_sort(items, std::greater(), [&](const Json& item) {
    return item.at(count_field).get<std::int64_t>();
  });
  items.resize(std::min(items.size(), TopKeys::kMaxSize));
}

void merge_usage(Json& merged, const Json& partial) {
  add_counts(merged, partial);
  if (merged.contains("keys")) {
    merge_top_keys(merged["keys"], partial.at("keys"), "used", false);
    merge_top_keys(merged["most_refused"], partial.at("most_refused"), "refused", true);
  } else if (partial.contains("used")) {
    for (const auto& [name, value] : partial.items()) merged.emplace(name, Json(value));
  }
}

void merge_overview(Json& merged, const Json& partial) {
  merged["serving"] = merged["serving"] == true && partial.at("serving") == true;
  merged["store_failing"] = merged["store_failing"] == true || partial.at("store_failing") == true;
  // Every agent has a link to each coordinator, so the highest count is the most complete.
  if (partial.at("agents") > merged["agents"]) {
    for (const char* name : {"agents", "lost_agents"}) merged[name] = partial.at(name);
  }
  std::map<Json, const Json*> partial_budgets;
  for (const Json& item : partial.at("budgets"))
    partial_budgets[item.at("budget").at("name")] = &item;
  for (Json& item : merged["budgets"]) {
    const auto found = partial_budgets.find(item["budget"]["name"]);
    if (found != partial_budgets.end()) add_counts(item, *found->second);
  }
}

// A coordinator that is disconnected from etcd still has buckets, which a peer may now own.
void clear_bucket_fields(Json& result) {
  if (result.contains("live_keys")) result["live_keys"] = 0;
  if (result.contains("keys")) result["keys"] = Json::array();
  if (!result.contains("budgets")) return;
  for (Json& item : result["budgets"]) item["live_keys"] = 0;
}

}  // namespace

std::string make_partial_result(MemberSessionId session_id, ShardSet shards,
                                std::string_view result) {
  return std::format(R"({{"run":{},"shards":{},"view":{}}})", session_id, shards.size(), result);
}

MergedResult merge_results(const std::string& local_result,
                           std::span<const PeerClientPool::PeerResponse> responses,
                           bool needs_all_shards) {
  Json total;
  std::set<MemberSessionId> session_ids;
  std::uint32_t shard_count = 0;
  // Throws a Json::exception if `text` is not a partial result.
  const auto add_partial_result = [&](const std::string& text) {
    Json partial = Json::parse(text);
    // Two URLs may lead to one coordinator.
    const auto session_id = partial.at("run").get<MemberSessionId>();
    if (session_ids.contains(session_id)) return;
    Json& result = partial.at("view");
    if (partial.at("shards") == 0) clear_bucket_fields(result);
    if (total.is_null()) {
      total = std::move(result);
    } else {
      (total.contains("budgets") ? merge_overview : merge_usage)(total, result);
    }
    shard_count += partial.at("shards").get<std::uint32_t>();
    session_ids.insert(session_id);
  };
  add_partial_result(local_result);

  MergedResult merged;
  std::vector<std::string> gaps;
  for (const PeerClientPool::PeerResponse& response : responses) {
    const auto parsed = response.parse_body(add_partial_result, "with an invalid body");
    if (parsed) continue;
    merged.errors_by_url.emplace(response.url, parsed.error());
    gaps.push_back(parsed.error());
  }
  if (needs_all_shards && shard_count < kShardCount)
    gaps.push_back(
        std::format("{} of the {} shards are left out", kShardCount - shard_count, kShardCount));

  const auto basis = std::ranges::fold_left(session_ids, MemberSessionId{0}, std::bit_xor());
  if (total.contains("counts") || total.contains("budgets"))
    total["basis"] = std::format("{:016x}", basis);
  if (!gaps.empty()) total.update({{"partial", true}, {"gaps", gaps}});
  merged.has_bucket = total.contains("used");
  merged.body = total.dump(-1, ' ', false, Json::error_handler_t::replace);
  return merged;
}

}  // namespace allot::coordinator::api
