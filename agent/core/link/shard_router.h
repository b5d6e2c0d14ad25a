#pragma once

#include <set>

#include "agent/core/bucket/bucket_state.h"
#include "agent/core/link/session.h"
#include "agent/core/options.h"

namespace allot::agent {

// Synchronizes the agent's catalog from the frames of kCatalogLink, and tracks which store it came
// from. Not thread-safe.
class CatalogSubscriber {
 public:
  CatalogSubscriber(const Options& options, Catalog& catalog, Time now);

  // Returns whether the catalog is now complete. A new one replaces the old only then.
  bool handle_frame(const CoordinatorFrame& frame, Time now);

  [[nodiscard]] bool has_catalog() const { return has_catalog_; }
  [[nodiscard]] std::uint64_t get_version() const { return version_; }

  [[nodiscard]] StoreBinding get_store_binding(Time now) const;
  // Call for each frame from the catalog's store, on any link.
  void record_store_contact(Time now) { last_contact_at_ = now; }
  // Returns the error if `frame` shows that `link` leads to a store that the agent may not use.
  [[nodiscard]] std::optional<std::string> validate_store(LinkId link,
                                                          const CoordinatorFrame& frame) const;
  // Whether both ids are known, and the catalog's is not `store_id`.
  [[nodiscard]] bool is_other_store(StoreId store_id) const {
    return store_id != 0 && store_id_ != 0 && store_id != store_id_;
  }

 private:
  [[nodiscard]] bool has_budgets() const { return !catalog_.get_budgets().empty(); }

  Catalog& catalog_;
  std::uint64_t seed_;
  std::optional<Catalog> loading_catalog_;
  std::uint64_t version_ = 0;
  bool has_catalog_;
  // 0 if the catalog is from --budgets, or from a cache file that release 0.2.0 wrote.
  StoreId store_id_;
  StoreId loading_store_id_ = 0;  // Becomes `store_id_` once the catalog is complete.
  std::optional<Time> last_contact_at_;
};

// The agent's sessions, and which of them serves each shard. At most one does. Not thread-safe.
class ShardRouter {
 public:
  ShardRouter(const Options& options, Catalog& catalog, Time now);

  [[nodiscard]] const std::vector<std::string>& get_urls() const { return urls_; }
  [[nodiscard]] const Session& get_session(LinkId link) const { return sessions_[link]; }
  Session& get_session(LinkId link) { return sessions_[link]; }

  void handle_connect(LinkId link, Time now);
  // If `error` is not empty, the driver has yet to close the link.
  void close(LinkId link, std::string error = {});
  // Handles all of `frame` but its grants, recalls and receipts. Returns whether the session is
  // open.
  bool handle_frame(LinkId link, const CoordinatorFrame& frame, Time now);
  struct AcquiredShards {
    ShardSet shards;
    ShardSet new_epoch_shards;  // Their leases are from an earlier owner.
  };
  // Assigns to `link` the shards that its coordinator serves.
  AcquiredShards apply_shard_map(LinkId link, Time now);

  [[nodiscard]] AgentContext make_context(Time now) const {
    return {{now, wall_offset_}, connected_shards_,        fleet_size_,
            round_trip_,         &acknowledged_sequences_, assumed_empty_at_};
  }
  // Whether it is still unknown if the coordinators are reachable.
  [[nodiscard]] bool is_starting() const { return startup_deadline_ != kNever; }
  [[nodiscard]] bool has_catalog() const { return subscriber_.has_catalog(); }
  [[nodiscard]] bool has_store_mismatch() const { return !mismatched_links_.empty(); }
  [[nodiscard]] StoreBinding get_store_binding(Time now) const {
    return subscriber_.get_store_binding(now);
  }

  // One sequence for all links, so that it increases for each coordinator across reconnections.
  std::uint64_t allocate_sequence() { return ++last_sequence_; }
  // Requests a frame on kCatalogLink. Returns a lower bound on its sequence number.
  std::uint64_t request_catalog_frame();

  [[nodiscard]] Time get_deadline() const;
  void tick(Time now);

 private:
  bool handle_catalog_frame(const CoordinatorFrame& frame, Time now);
  void sync_coordinator_urls();
  // Returns whether `new_owner` may serve `shard` in `epoch`, and takes it from an earlier owner.
  bool reassign_shard(std::uint32_t shard, Epoch epoch, const Session& new_owner);
  void end_startup_in_outage();
  void update_link_state();

  CatalogSubscriber subscriber_;
  Hello hello_;
  std::vector<std::string> urls_{1};
  std::deque<Session> sessions_{1};
  std::set<LinkId> mismatched_links_;
  std::uint64_t last_sequence_ = 0;
  std::array<Epoch, kShardCount> epochs_{};  // The epoch of each shard's leases.
  std::array<std::uint64_t, kShardCount> acknowledged_sequences_{};
  ShardSet connected_shards_;
  // Shards in a handover count as connected until the deadline, so checks wait for the next owner.
  ShardSet migrating_shards_;
  Time migration_deadline_ = kNever;
  Time started_at_;
  Time startup_deadline_;
  std::optional<Time> assumed_empty_at_;
  Duration wall_offset_;
  Duration round_trip_{};
  std::uint32_t fleet_size_;
};

}  // namespace allot::agent
