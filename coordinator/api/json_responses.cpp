#include "coordinator/api/json_responses.h"

#include <nlohmann/json.hpp>

#include <format>

#include "common/budget/serialization.h"

namespace allot::coordinator::api {
namespace {

using Json = nlohmann::ordered_json;

// Bounds the time for which a page of large budgets blocks the loop.
constexpr std::size_t kMaxPageBytes = std::size_t{512} << 10;
// Small enough to poll every second.
constexpr std::size_t kOverviewPageSize = 100;

std::string dump_json(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string escape_key(const std::string& key) {
  const bool is_text = is_utf8(key);
  std::string escaped;
  for (const char c : key) {
    const auto byte = static_cast<unsigned char>(c);
    escaped +=
        c == '%' || (!is_text && byte >= 0x80) ? std::format("%{:02X}", byte) : std::string(1, c);
  }
  return escaped;
}

Json make_key_fields(const std::string& key) {
  Json json = Json::object();
  if (!key.empty()) json["key"] = key;
  if (!is_utf8(key)) json["key_escaped"] = escape_key(key);
  return json;
}

// Serializes the items of `map` whose keys follow `after`, each with `serialize_item`.
std::string serialize_page(std::string_view name, const auto& map, const std::string& after,
                           auto serialize_item) {
  std::string items;
  auto iterator = map.upper_bound(after);
  for (std::size_t n = 0;
       iterator != map.end() && n < kMaxPageItems && items.size() < kMaxPageBytes;
       ++n, ++iterator) {
    items += (n == 0 ? "" : ",") + serialize_item(iterator->first, iterator->second);
  }
  const Json next = iterator == map.end() ? Json() : Json(escape_key(std::prev(iterator)->first));
  return std::format(R"({{"{}":[{}],"next":{}}})", name, items, dump_json(next));
}

// Returns null for a null `value`, which is a Budget or a LimitSpec.
Json to_json_or_null(const auto* value) {
  return value == nullptr ? Json() : Json::parse(to_json(*value));
}

Json to_json_ms(Duration duration) {
  if (duration == kForever) return nullptr;
  return std::chrono::ceil<std::chrono::milliseconds>(duration).count();
}

Json to_json_value(const Usage::Holder& lease) {
  return {{"agent", lease.agent},
          {"slots", lease.leased_capacity.count()},
          {"unspent", lease.unspent_tokens.count()},
          {"rate_per_second", lease.per_second},
          {"demand_per_second", lease.demand},
          {"expires_in_ms", to_json_ms(lease.expires_in)},
          {"age_ms", to_json_ms(lease.age)}};
}

Json to_json_value(const AgentStatus& agent) {
  return {{"name", agent.name},
          {"version", agent.version},
          {"incarnation", std::format("{:016x}", agent.incarnation)},
          {"silent_ms", to_json_ms(agent.idle_duration)}};
}

Json to_json_value(const BudgetCounters& counters) {
  // The sums are integers, and are written as such while they fit in an int64.
  const auto to_number = [](double sum) {
    return sum < 0x1p63 ? Json(static_cast<std::int64_t>(sum)) : Json(sum);
  };
  return {{"allowed", to_number(counters.allowed)},
          {"refused", to_number(counters.denied)},
          {"allowed_tokens", to_number(counters.allowed_tokens)},
          {"refused_tokens", to_number(counters.denied_tokens)}};
}

Json list_most_denied_keys(const BudgetState& budget_state) {
  std::vector<TopKeys::KeyCount> keys = budget_state.top_denied.get_keys();
  std::ranges::stable_sort(keys, std::greater(), &TopKeys::KeyCount::count);
  Json list = Json::array();
  for (const auto& [key, denied_count] : keys) {
    if (denied_count) list.emplace_back(make_key_fields(key))["refused"] = denied_count.count();
  }
  return list;
}

Json make_budget_summary(const BudgetState& budget_state) {
  return {{"budget", Json::parse(to_json(budget_state.get_budget()))},
          {"limit_per_second", budget_state.get_limit("", 0).get_rate_per_second()},
          {"live_keys", budget_state.key_count},
          {"counts", to_json_value(budget_state.counters)}};
}

Json to_json_value(const Usage& usage) {
  Json json = make_key_fields(usage.key);
  if (!usage.tier.empty()) json["tier"] = usage.tier;
  if (usage.limit.unlimited) json["unlimited"] = true;
  json["limit"] = usage.limit.tokens.count();
  if (usage.limit.kind == Kind::kTokenBucket) json["burst"] = usage.limit.capacity.count();
  json["used"] = usage.used.count();
  json["remaining"] = usage.remaining.count();
  json["leased"] = usage.leased.count();
  json["full_in_ms"] = to_json_ms(usage.time_to_full);
  json["retry_after_ms"] = to_json_ms(usage.retry_after);
  Json& leases = json["holders"] = Json::array();
  for (const Usage::Holder& lease : usage.holders) leases.push_back(to_json_value(lease));
  return json;
}

Json to_json_value(const BudgetState* budget_state, const OverrideDelta& delta) {
  Json json = make_key_fields(delta.key);
  const bool exists = budget_state != nullptr && budget_state->overrides.contains(delta.key);
  json["before"] = exists ? Json::parse(to_json(budget_state->overrides.at(delta.key))) : Json();
  if (delta.limit_spec) json["after"] = Json::parse(to_json(*delta.limit_spec));
  return json;
}

Json to_json_value(const BudgetState* budget_state, const BudgetDiff& diff,
                   const OverrideUpdates& updates) {
  Json overrides = Json::array();
  Json pruned = Json::array();
  for (const std::size_t index : diff.listed_override_indexes)
    (updates[index].limit_spec ? overrides : pruned)
        .push_back(to_json_value(budget_state, updates[index]));
  return {{"name", diff.name},
          {"before", to_json_or_null(diff.before.get())},
          {"after", to_json_or_null(diff.after)},
          {"overrides_set", diff.put_override_count},
          {"overrides_deleted", diff.deleted_override_count},
          {"overrides", overrides},
          {"pruned_overrides", pruned}};
}

}  // namespace

std::string serialize_catalog_diff(const Catalog& catalog, const CatalogDiffBuilder& diff_builder,
                                   const DiscardReasons& discards, bool applied) {
  const std::vector<BudgetDiff>& diffs = diff_builder.get_diffs();
  const auto count = [&](auto predicate) { return std::ranges::count_if(diffs, predicate); };
  Json budgets = Json::array();
  std::size_t set_count = 0;
  std::size_t deleted_count = 0;
  for (const BudgetDiff& diff : diffs) {
    set_count += diff.put_override_count;
    deleted_count += diff.deleted_override_count;
    if (budgets.size() < kMaxPageItems)
      budgets.push_back(
          to_json_value(catalog.find(diff.name), diff, diff_builder.get_override_updates()));
  }
  return dump_json({{"applied", applied},
                    {"created", count([](auto& diff) { return !diff.before; })},
                    {"changed", count([](auto& diff) { return diff.before && diff.after; })},
                    {"deleted", count([](auto& diff) { return !diff.after; })},
                    {"overrides_set", set_count},
                    {"overrides_deleted", deleted_count},
                    {"overrides_adopted", diff_builder.get_adopted_count()},
                    {"discards", nlohmann::json(discards)},
                    {"budgets", budgets}});
}

std::string serialize_budgets_page(const Catalog& catalog, const std::string& after) {
  return serialize_page("budgets", catalog.get_budgets(), after,
                        [](const std::string&, const BudgetState& budget_state) {
                          return to_json(budget_state.get_budget());
                        });
}

std::string serialize_overrides_page(const Overrides& overrides, const std::string& after) {
  return serialize_page("overrides", overrides, after,
                        [](const std::string& key, const LimitSpec& limit_spec) {
                          Json json = make_key_fields(key);
                          json.update(Json::parse(to_json(limit_spec)));
                          return dump_json(json);
                        });
}

std::string serialize_overview_page(const Coordinator& core, const std::string& prefix,
                                    const std::string& after) {
  const Catalog::BudgetMap& budget_states = core.get_catalog().get_budgets();
  auto iterator =
      after < prefix ? budget_states.lower_bound(prefix) : budget_states.upper_bound(after);
  const auto has_more = [&] {
    return iterator != budget_states.end() && iterator->first.starts_with(prefix);
  };
  Json budgets = Json::array();
  while (has_more() && budgets.size() < kOverviewPageSize)
    budgets.push_back(make_budget_summary(iterator++->second));
  return dump_json({{"serving", core.is_serving()},
                    {"store_failing", core.is_store_failing()},
                    {"agents", core.get_totals().agent_count},
                    {"lost_agents", core.get_totals().lost_agent_count},
                    {"budget_count", budget_states.size()},
                    {"budgets", budgets},
                    {"next", has_more() ? Json(std::prev(iterator)->first) : Json()}});
}

std::string serialize_usage(const BudgetState& budget_state, const std::optional<Usage>& usage) {
  Json json{{"budget", budget_state.get_budget().name}};
  if (usage) json.update(to_json_value(*usage));
  if (usage && budget_state.overrides.contains(usage->key)) json["overridden"] = true;
  if (!budget_state.get_budget().per_key) json["counts"] = to_json_value(budget_state.counters);
  return dump_json(json);
}

std::string serialize_top_keys(const BudgetState& budget_state, const std::vector<Usage>& keys) {
  Json list = Json::array();
  for (const Usage& usage : keys) list.push_back(to_json_value(usage));
  return dump_json({{"budget", budget_state.get_budget().name},
                    {"limit", budget_state.get_budget().limit.count()},
                    {"live_keys", budget_state.key_count},
                    {"counts", to_json_value(budget_state.counters)},
                    {"keys", list},
                    {"most_refused", list_most_denied_keys(budget_state)}});
}

std::string serialize_agents(const std::vector<AgentStatus>& agents,
                             const std::vector<AgentStatus>& rejected_agents) {
  Json json{{"agents", Json::array()}, {"lost", Json::array()}};
  for (const AgentStatus& agent : agents)
    json[agent.connected ? "agents" : "lost"].push_back(to_json_value(agent));
  for (const AgentStatus& agent : rejected_agents) json["rejected"].push_back(to_json_value(agent));
  return dump_json(json);
}

std::string serialize_coordinators(const ClusterTopology& topology) {
  Json list = Json::array();
  for (const ClusterTopology::ShardOwner& owner : topology.owners)
    list.push_back({{"url", owner.url}, {"shards", owner.shards.size()}, {"self", owner.is_self}});
  return dump_json({{"clustered", topology.clustered},
                    {"in_touch", topology.store_connected},
                    {"coordinators", list},
                    {"unowned_shards", topology.unowned_shards.size()}});
}

}  // namespace allot::coordinator::api
