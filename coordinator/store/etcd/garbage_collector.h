#pragma once

#include "coordinator/store/etcd/catalog_log.h"
#include "coordinator/store/etcd/cluster_state_cache.h"
#include "coordinator/store/etcd/compaction_policy.h"
#include "coordinator/store/etcd/etcd_bucket_log.h"
#include "coordinator/store/etcd/periodic_task.h"

namespace allot::coordinator::etcd {

// Bounds the size of the store. Every session runs one, on its own thread; the steps of different
// sessions may interleave in any order.
class GarbageCollector {
 public:
  // `staging_blob_id` is the blob that the session is writing, or 0.
  GarbageCollector(EtcdEndpoints& endpoints, MemberSessionId session_id, BudgetIndex& budget_index,
                   EtcdBucketLog& bucket_log, const std::atomic<std::uint64_t>& staging_blob_id)
      : client_(endpoints),
        session_id_(session_id),
        budget_index_(budget_index),
        bucket_log_(bucket_log),
        staging_blob_id_(staging_blob_id) {}

  // Starts the next collection early. Thread-safe.
  void trigger_collection() { task_.trigger_step(); }

 private:
  void collect_garbage();
  void compact_bucket_log();
  void erase_ended_sessions(const ClusterState& state);
  void collect_catalog_garbage(const ClusterStateCache& cache, const ClusterState& state);
  void erase_orphaned_chunks(const std::vector<CatalogLogEntry>& log, EtcdRevision revision,
                             const ClusterState& state);
  void compact_catalog_log(const std::vector<CatalogLogEntry>& log, EtcdRevision revision,
                           CatalogLogIndex last_index);

  EtcdClient client_;
  const KeyLayout& keys_ = client_.get_keys();
  MemberSessionId session_id_;
  BudgetIndex& budget_index_;
  EtcdBucketLog& bucket_log_;
  const std::atomic<std::uint64_t>& staging_blob_id_;
  Compactor compactor_;
  std::size_t live_session_count_ = 1;
  Time next_collection_at_;
  std::map<MemberSessionId, Time> unreferenced_since_;
  std::uint64_t purged_drop_version_ = 0;
  Time next_purge_at_;
  std::vector<std::uint64_t> last_catalog_inputs_;  // The inputs of the last catalog collection.
  Time next_catalog_collection_at_;
  // Last, since its thread uses the other members.
  PeriodicTask task_{client_, kSessionRenewalInterval, [this] { collect_garbage(); }};
};

}  // namespace allot::coordinator::etcd
