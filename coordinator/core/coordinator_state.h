#pragma once

#include "coordinator/core/catalog/catalog_publisher.h"
#include "coordinator/core/lease/lease_manager.h"
#include "coordinator/core/session/session_manager.h"

namespace allot::coordinator {

// The components of one Coordinator, which SessionManager, CatalogUpdater and ShardMigrator share.
// They refer to each other, so it must not be copied or moved. Not thread-safe.
struct CoordinatorState {
  // Runs all timers that are due at `now`. Entry points call it before they read `clock`.
  ClockReading advance_time(Time now) {
    clock.now = std::max(clock.now, now);
    sessions.tick();
    committer.tick(clock.now);
    lease_manager.tick(clock);
    for (const LinkId link : registry.tick(clock.now))
      sessions.reject_link(link, "the agent timed out");
    lease_manager.update_takeover(clock);
    return clock;
  }

  std::uint64_t seed = 0;
  bool is_member = false;
  StoreId store_id = 0;
  ClockReading clock;
  ShardOwnership shards;
  Catalog catalog;
  Outbox outbox;
  GroupCommitter committer{outbox, seed};
  AgentRegistry registry{committer};
  BucketTable buckets{catalog, shards, committer, seed};
  LeaseManager lease_manager{shards, buckets, registry, committer, outbox, seed};
  CatalogPublisher publisher{catalog, outbox};
  SessionManager sessions{*this};
};

}  // namespace allot::coordinator
