#pragma once

#include <gmock/gmock.h>

#include <map>
#include <mutex>
#include <thread>

#include "coordinator/store/etcd/etcd_store.h"
#include "tests/support/etcd_cluster.h"

namespace allot::coordinator {

using namespace std::chrono_literals;
using namespace std::string_literals;
using BucketRecordMap = std::map<BucketId, BucketRecord>;

// Returns a record with one revision for each of `limits`.
BudgetRecord make_budget_record(const std::string& name, BudgetId id,
                                const std::vector<int>& limits = {1});
// Returns incompressible bytes that depend only on `seed`.
std::string make_random_bytes(std::size_t size, std::uint64_t seed);
BucketRecordMap read_bucket_records(Store& store);
// Returns one line for each revision and override, in order.
std::vector<std::string> describe_catalog(const std::vector<BudgetRecord>& budgets,
                                          const std::vector<OverrideDelta>& overrides);
// Returns the contents of a backup file of `store`.
std::string create_backup(Store& store, const std::function<void()>& between_chunks = [] {});

template <class Error = StoreError>
auto fails_with(const std::string& text) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
}

EtcdOptions make_etcd_options(const test::EtcdCluster& etcd, const std::string& prefix = "/allot/");
// Maps each etcd key under `prefix` to the size of its value.
std::map<std::string, std::size_t> read_key_sizes(const test::EtcdCluster& etcd,
                                                  const std::string& prefix);
std::size_t count_stored_bytes(const test::EtcdCluster& etcd, const std::string& prefix);

// A member session that renews itself and records its ClusterEvents.
class TestMember {
 public:
  explicit TestMember(const EtcdOptions& options, bool watching = true);

  [[nodiscard]] ClusterStore& get_store() { return *store_; }
  void start_watching();
  void stop_renewing() { renewal_thread_ = {}; }

  [[nodiscard]] std::vector<ClusterEvent> get_events() const;
  // Returns the state of the latest event, after waiting for the first.
  [[nodiscard]] ClusterState get_cluster_state() const;
  [[nodiscard]] bool is_session_live(MemberSessionId session_id) const;
  // Waits for the update at `log_index`, and returns all the updates received.
  [[nodiscard]] std::vector<CatalogUpdate> wait_for_updates(CatalogLogIndex log_index) const;

  // Acquires every shard, and returns the session of the last previous owner.
  MemberSessionId acquire_all_shards();
  // Commits `update` at the next log index, without marking it as prepared.
  void propose_update(CatalogUpdate update);
  // Proposes `update`, and marks it as prepared and applied for this member's shards.
  void apply_update(CatalogUpdate update);

  Snapshot snapshot;
  ShardAssignment assignment;

 private:
  mutable std::mutex mutex_;
  std::vector<ClusterEvent> events_;
  std::unique_ptr<ClusterStore> store_;
  CatalogLogIndex log_index_ = 0;
  std::jthread renewal_thread_;
};

}  // namespace allot::coordinator
