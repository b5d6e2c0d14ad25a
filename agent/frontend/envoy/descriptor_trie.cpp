#include "agent/frontend/envoy/descriptor_trie.h"

#include <algorithm>

#include "agent/frontend/shared/client_key_resolver.h"

namespace allot::agent::envoy {
namespace {

void append_escaped(std::string_view value, std::string& key) {
  for (const char byte : value) {
    if (byte == '|' || byte == '\\') key += '\\';
    key += byte;
  }
}

// Returns the value of `entry`. For an IPv6 remote_address, returns the gate's key in `address`.
std::string_view get_key_component(const pb::Pair& entry, api::DerivedKey& address) {
  const bool is_ipv6_client = entry.key() == "remote_address" && entry.value().contains(':') &&
                              api::write_address_key(entry.value(), address);
  return is_ipv6_client ? address.get_view() : entry.value();
}

}  // namespace

DescriptorTrie::BudgetList DescriptorTrie::select_budgets(const Catalog& catalog) {
  BudgetList budgets;
  for (const auto& [name, budget_state] : catalog.get_budgets()) {
    if (budget_state->budget->envoy) budgets.push_back(budget_state->budget);
  }
  return budgets;
}

void DescriptorTrie::set_budgets(BudgetList budgets) {
  if (budgets == budgets_) return;
  edges_.clear();
  budgets_by_node_.assign(1, {});
  budgets_ = std::move(budgets);
  for (const auto& budget : budgets_) {
    NodeIndex node = add_edge({kRoot, budget->envoy->domain, std::nullopt});
    for (const auto& entry : budget->envoy->descriptor)
      node = add_edge({node, entry.key, entry.value});
    budgets_by_node_[node].push_back(budget.get());
  }
  for (auto& node_budgets : budgets_by_node_) std::ranges::sort(node_budgets, {}, &Budget::name);
}

DescriptorTrie::NodeIndex DescriptorTrie::add_edge(const Edge& edge) {
  const auto [found, added] =
      edges_.try_emplace(edge, static_cast<NodeIndex>(budgets_by_node_.size()));
  if (added) budgets_by_node_.emplace_back();
  return found->second;
}

std::span<const Budget* const> DescriptorTrie::find(std::string_view domain,
                                                    const pb::Descriptor& descriptor) const {
  return find_in_subtree({kRoot, domain, std::nullopt}, descriptor, 0);
}

std::span<const Budget* const> DescriptorTrie::find_in_subtree(const Edge& edge,
                                                               const pb::Descriptor& descriptor,
                                                               int depth) const {
  const auto found = edges_.find(edge);
  if (found == edges_.end()) return {};
  const NodeIndex node = found->second;
  if (depth == descriptor.entries_size()) return budgets_by_node_[node];
  const pb::Pair& entry = descriptor.entries(depth);
  const auto exact = find_in_subtree({node, entry.key(), entry.value()}, descriptor, depth + 1);
  return exact.empty() ? find_in_subtree({node, entry.key(), std::nullopt}, descriptor, depth + 1)
                       : exact;
}

void write_bucket_key(const Budget& budget, const pb::Descriptor& descriptor, std::string& key) {
  const auto& entries = budget.envoy->descriptor;
  const bool is_composite =
      std::ranges::count_if(entries, [](auto& candidate) { return !candidate.value; }) > 1;
  key.clear();
  for (int i = 0; i < descriptor.entries_size(); ++i) {
    if (entries[i].value) continue;
    api::DerivedKey address;
    const std::string_view value = get_key_component(descriptor.entries(i), address);
    if (is_composite) {
      append_escaped(value, key);
      key += '|';
    } else {
      key = value;
    }
  }
  if (is_composite) key.pop_back();
  if (key.empty()) key = api::kUnidentifiedKey;
  if (!api::needs_hashing(key)) return;
  api::DerivedKey hashed_key;
  api::write_hashed_key(key, hashed_key);
  key = hashed_key.get_view();
  key.shrink_to_fit();  // The string is reused, and may have held a megabyte.
}

}  // namespace allot::agent::envoy
