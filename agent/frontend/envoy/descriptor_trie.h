#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "agent/core/catalog.h"
#include "agent/frontend/envoy/messages.pb.h"

namespace allot::agent::envoy {

// Matches descriptors to budgets. Not thread-safe.
class DescriptorTrie {
 public:
  using BudgetList = std::vector<std::shared_ptr<const Budget>>;

  // Returns the budgets that have an `envoy` field.
  static BudgetList select_budgets(const Catalog& catalog);
  // Rebuilds the trie, unless `budgets` is unchanged.
  void set_budgets(BudgetList budgets);

  // Returns the best matches with as many entries as `descriptor`, ordered by name. An exact value
  // has priority over a bare key, and an earlier entry over all later ones.
  [[nodiscard]] std::span<const Budget* const> find(std::string_view domain,
                                                    const pb::Descriptor& descriptor) const;

 private:
  // The edges from kRoot are domains.
  using NodeIndex = std::uint32_t;
  using Edge = std::tuple<NodeIndex, std::string_view, std::optional<std::string_view>>;
  static constexpr NodeIndex kRoot = 0;

  NodeIndex add_edge(const Edge& edge);
  [[nodiscard]] std::span<const Budget* const> find_in_subtree(const Edge& edge,
                                                               const pb::Descriptor& descriptor,
                                                               int depth) const;

  BudgetList budgets_;  // Owns the strings that `edges_` refers to.
  absl::flat_hash_map<Edge, NodeIndex> edges_;
  std::vector<std::vector<const Budget*>> budgets_by_node_;
};

// Sets `key` from the entries for which `budget` has no value. `descriptor` must match `budget`.
void write_bucket_key(const Budget& budget, const pb::Descriptor& descriptor, std::string& key);

}  // namespace allot::agent::envoy
