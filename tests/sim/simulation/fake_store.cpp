#include "tests/sim/simulation/fake_store.h"

namespace allot::sim {

coordinator::Snapshot FakeStore::open() {
  coordinator::Snapshot snapshot{std::exchange(clean_shutdown, false), generation, catalog_version};
  for (const auto& [incarnation, record] : agents) snapshot.agents.push_back(record);
  for (const auto& [name, record] : budgets) snapshot.budgets.push_back(record);
  for (const auto& [id, limit_spec] : overrides)
    snapshot.overrides.push_back({id.first, id.second, limit_spec});
  snapshot.identity.id = kStoreId;
  return snapshot;
}

void FakeStore::apply_batch(const coordinator::WriteBatch& batch) {
  clean_shutdown = batch.clean_shutdown;
  for (const auto& record : batch.agents) agents[record.incarnation] = record;
  for (const Incarnation incarnation : batch.deleted_agents) agents.erase(incarnation);
  for (const auto& [bucket, record] : batch.bucket_records) put_or_erase(buckets, bucket, record);
  apply_update(batch);
}

}  // namespace allot::sim
