#pragma once

#include <string>
#include <vector>

#include "coordinator/api/cluster_usage_scan.h"

// Serializers of response bodies. A key may contain any bytes, but JSON cannot: if it is not UTF-8,
// `key` has U+FFFD in it and `key_escaped` has the exact value.
namespace allot::coordinator::api {

std::string serialize_budgets_page(const Catalog& catalog, const std::string& after);
// The page's `next` is a percent-encoded key.
std::string serialize_overrides_page(const Overrides& overrides, const std::string& after);

// Lists the first kMaxPageItems budgets, with BudgetDiff::kMaxListedOverrides overrides each. The
// totals include the unlisted ones.
std::string serialize_catalog_diff(const Catalog& catalog, const CatalogDiffBuilder& diff_builder,
                                   const DiscardReasons& discards, bool applied);

// Serializes the fleet's health, and the counters of the budgets that start with `prefix`.
std::string serialize_overview_page(const Coordinator& core, const std::string& prefix,
                                    const std::string& after);

// `usage` is nullopt if this coordinator does not serve the bucket's shard.
std::string serialize_usage(const BudgetState& budget_state, const std::optional<Usage>& usage);
std::string serialize_top_keys(const BudgetState& budget_state, const std::vector<Usage>& keys);
std::string serialize_agents(const std::vector<AgentStatus>& agents,
                             const std::vector<AgentStatus>& rejected_agents);
std::string serialize_coordinators(const ClusterTopology& topology);

}  // namespace allot::coordinator::api
