#pragma once

#include "common/net/tls.h"
#include "coordinator/cluster/cluster_state.h"
#include "coordinator/store/store.h"

namespace allot::coordinator {

// A concurrent write by another coordinator took precedence. Nothing was written.
class StoreConflict : public StoreError {
 public:
  using StoreError::StoreError;
};

// The write was sent but not confirmed, so it may have been committed.
class StoreOutcomeUnknown : public StoreError {
 public:
  using StoreError::StoreError;
};

// One member session on a store that several coordinators share. Opening it starts the session,
// which is then in the ClusterState but has no ShardAssignment. After the session ends, every write
// fails. A write that appeared to fail is never committed after a later one.
//
// As a Store:
// - The snapshot has the catalog at get_min_prepared_index(), and no agents. ClusterEvents deliver
//   the later updates.
// - A WriteBatch's agents are this session's list. Its bucket records belong to this session's
//   shards, each on its shard's clock. They may be written in several transactions.
// - The store's clock is this session's clock, and starts close to that of shard 0.
// - All times in backup pages are on the store's clock.
//
// Three threads may use it concurrently: one that writes, one that reads and one that renews.
class ClusterStore : public Store {
 public:
  [[nodiscard]] virtual MemberSessionId get_session_id() const = 0;

  // Null without TLS. A reload applies to later connections.
  [[nodiscard]] virtual std::shared_ptr<net::TlsContext> get_tls_context() const = 0;

  // Calls `listener` on an internal thread until the store is destroyed. The first event has all
  // changes since the snapshot. Call it once.
  virtual void watch_cluster(std::function<void(ClusterEvent)> listener) = 0;

  using Store::commit;
  // Writer thread. Atomically appends `update`, whose times are on the clock of shard 0, to the
  // catalog log. Throws StoreConflict unless the log ends at `update.log_index` - 1.
  virtual void commit(const CatalogUpdate& update) = 0;
  // Throws StoreConflict if `update.acquired_from` has changed.
  virtual void write_assignment(const AssignmentUpdate& update) = 0;
  virtual void end_session() = 0;

  // Reader thread, like read_page(). Each read sees every write committed before it began.
  virtual std::vector<AgentRecord> read_agents(MemberSessionId session_id) = 0;
  virtual void read_shard(std::uint32_t shard, BucketVisitor visit) = 0;

  // Renewal thread. Publishes the session's clock. Returns false if the session has ended.
  // Otherwise it lasts kMemberSessionTtl from the start of the call, unless an operator revokes it.
  virtual bool renew_session() = 0;
};

}  // namespace allot::coordinator
