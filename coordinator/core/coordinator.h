#pragma once

#include <memory>

#include "coordinator/core/bucket/group_committer.h"
#include "coordinator/core/catalog/catalog.h"
#include "coordinator/core/shard_ownership.h"

namespace allot::coordinator {

class CatalogUpdater;
class ShardMigrator;

// A standalone coordinator owns every shard from the start, and its write batches carry the catalog
// updates. A cluster member starts with no shards, and is controlled by a Member.
enum class Role : std::uint8_t { kStandalone, kMember };

// The coordinator's pure core: it takes messages and `now`, and returns messages, write batches and
// a deadline. After any calls, the driver calls flush_frames(), take_write_batch() and
// get_deadline(); doing so once for many calls batches frames and commits. Not thread-safe.
class Coordinator {
 public:
  // `seed` is random and not 0. It is also a standalone coordinator's epoch.
  Coordinator(const Snapshot& snapshot, std::uint64_t seed, ClockReading clock,
              Role role = Role::kStandalone);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator();
  // Call only before any other method, or between ShardMigrator's begin_load() and start_serving().
  void restore_bucket(const BucketId& bucket, const BucketRecord& record);

  // Sets the wall clock offset. Call it before each batch of other calls.
  void set_wall_clock(ClockReading clock);

  void handle_frame(LinkId link, const AgentFrame& frame, Time now);
  void handle_disconnect(LinkId link);
  // Passes the queued frames to `send`. The driver closes a link after a frame with an error.
  void flush_frames(std::function_ref<void(LinkId, const CoordinatorFrame&)> send);

  [[nodiscard]] Time get_deadline() const;
  void tick(Time now);

  // Returns the next batch, if one is due and none is in flight. Then call complete_commit().
  std::optional<WriteBatch> take_write_batch(Time now);
  // Returns whether the batch held the proposed update, which is now applied or, unless
  // `succeeded`, dropped. The other writes of a failed batch are retried in a later one.
  bool complete_commit(bool succeeded, Time now);

  // Standalone only. Starts an atomic update, which takes effect once committed. `operations` must
  // be valid, and the previous update must have finished. No-ops are skipped.
  void propose_update(std::vector<CatalogOperation> operations, Time now);
  // With many overrides, both stages take several ticks.
  [[nodiscard]] bool is_preparing() const;
  [[nodiscard]] bool is_applying() const;
  // Returns the last finished update, or null. Freeing it may be slow, and is safe on any thread.
  std::shared_ptr<void> take_garbage();

  // Stops leasing from `shards`, and recalls their leases.
  void drain_shards(ShardSet shards, Time now);
  [[nodiscard]] bool is_drained(ShardSet shards);
  // Standalone only, after draining has finished or timed out. Afterwards, only commit write
  // batches until there are none left.
  void stop(Time now);

  // False while it waits for a previous owner's leases, or after its ownership deadline.
  [[nodiscard]] bool is_serving() const;
  [[nodiscard]] ShardSet get_shards() const;
  [[nodiscard]] bool is_store_failing() const;
  [[nodiscard]] const Catalog& get_catalog() const;
  // Changes whenever the catalog does.
  [[nodiscard]] std::uint64_t get_catalog_version() const;
  [[nodiscard]] std::vector<AgentStatus> get_agents(Time now) const;
  [[nodiscard]] CoordinatorTotals get_totals() const;
  // Returns the spending dropped since the last call.
  DroppedSpending take_dropped_spending();
  // `key` is empty for a shared budget. `tier` defaults to the one that `key` last used.
  Usage get_usage(const BudgetState& budget_state, std::string_view key,
                  std::optional<std::string_view> tier, Time now);
  // Returns the most-used keys, in descending order of `used`.
  std::vector<Usage> get_top_usage(const BudgetState& budget_state, Time now);
  // Returns the budget's buckets that have leases.
  [[nodiscard]] std::vector<BucketId> list_active_buckets(const BudgetState& budget_state) const;
  // Appends to `ids` a batch of the idle buckets whose budgets pass `filter`. `cursor` starts at 0.
  // Returns the next cursor, or nullopt after the last batch.
  std::optional<std::size_t> list_idle_buckets(std::size_t cursor,
                                               std::function_ref<bool(BudgetId)> filter,
                                               std::vector<BucketId>& ids) const;

  // The remaining methods are for cluster members.

  // No other coordinator can own its shards before `deadline`. After it, the core closes every link
  // and grants nothing until a later deadline is set.
  void set_ownership_deadline(Time deadline, Time now);
  CatalogUpdater& get_updater();
  ShardMigrator& get_migrator();

 private:
  struct Impl;
  std::indirect<Impl> impl_;
};

}  // namespace allot::coordinator
