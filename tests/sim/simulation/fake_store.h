#pragma once

#include <map>

#include "coordinator/core/records.h"

namespace allot::sim {

template <class Map, class Key, class Value>
void put_or_erase(Map& map, const Key& key, const std::optional<Value>& value) {
  if (value) {
    map[key] = *value;
  } else {
    map.erase(key);
  }
}

// The contents of a store, in memory.
struct FakeStore {
  static constexpr StoreId kStoreId = 2;

  bool clean_shutdown = true;
  Generation generation = 0;
  std::uint64_t catalog_version = 0;
  Time clock;
  std::map<Incarnation, coordinator::AgentRecord> agents;
  std::map<BucketId, coordinator::BucketRecord> buckets;
  std::map<std::string, coordinator::BudgetRecord> budgets;
  std::map<std::pair<std::string, std::string>, LimitSpec> overrides;

  coordinator::Snapshot open();
  void apply_batch(const coordinator::WriteBatch& batch);
  // Applies the catalog fields of a WriteBatch or a CatalogUpdate.
  template <class Update>
  void apply_update(const Update& update) {
    generation = update.generation;
    catalog_version = update.catalog_version;
    clock = update.clock;
    for (const BudgetId id : update.purged_budget_ids) {
      std::erase_if(buckets, [&](const auto& row) { return row.first.budget == id; });
    }
    for (const std::string& name : update.deleted_budgets) {
      budgets.erase(name);
      std::erase_if(overrides, [&](const auto& row) { return row.first.first == name; });
    }
    for (const auto& record : update.budgets)
      budgets[record.revisions.back().budget->name] = record;
    for (const auto& delta : update.overrides) {
      put_or_erase(overrides, std::pair(delta.budget, delta.key), delta.limit_spec);
    }
  }
};

}  // namespace allot::sim
