#pragma once

#include "coordinator/cluster/catalog_replicator.h"
#include "coordinator/cluster/clock_offset_tracker.h"
#include "coordinator/cluster/shard_balancer.h"

namespace allot::coordinator {

// How long a handover waits for recalled leases before it releases their shards anyway.
inline constexpr Duration kHandoverRecallTimeout = std::chrono::milliseconds(150);

// One session of a coordinator in a cluster: it acquires and releases shards, and replicates the
// catalog. Like the core, it does no I/O. After any call on either, the driver calls poll_job(),
// and commits the core's write batches as in standalone mode. Not thread-safe.
class Member {
 public:
  // A Job is one store operation: an assignment write, a catalog update or a read.
  struct ReadAgents {
    MemberSessionId session_id = 0;
  };
  struct ReadShard {
    std::uint32_t shard = 0;
  };
  using Job = std::variant<AssignmentUpdate, CatalogUpdate, ReadAgents, ReadShard>;
  struct JobResult {
    WriteResult write_result;
    std::vector<AgentRecord> agents;
    std::vector<std::pair<BucketId, BucketRecord>> bucket_records;
  };

  // `log_index` is that of the snapshot from which `core` was constructed.
  Member(Coordinator& core, MemberSessionId session_id, CatalogLogIndex log_index);

  void handle_event(ClusterEvent event, Time now);
  // Records a successful session renewal that started at `started_at`.
  void handle_renewal(Time started_at, Time now);
  // Returns the next job, if there is one and none is in flight. Then call complete_job().
  std::optional<Job> poll_job(Time now);
  void complete_job(JobResult result, Time now);
  // Returns when to call poll_job() if no event comes first.
  [[nodiscard]] Time get_deadline() const { return deadline_; }

  [[nodiscard]] bool can_propose() const;
  void propose_update(std::vector<CatalogOperation> operations, Time now);
  std::optional<WriteResult> take_update_result() {
    return replicator_.take_result(cluster_state_);
  }
  void abandon_update();

  // Starts to release every shard.
  void begin_shutdown() { shutting_down_ = true; }
  // The session must now be ended: it has left, or a write left its assignment unknown.
  [[nodiscard]] bool is_finished() const { return phase_ == Phase::kFinished; }

  [[nodiscard]] bool is_connected(Time now) const { return now < ownership_deadline_; }
  [[nodiscard]] bool has_joined() const { return joined_; }
  // No bucket records are being written or loaded for a migration.
  [[nodiscard]] bool is_migration_idle() const {
    return phase_ == Phase::kSteady || phase_ == Phase::kDraining;
  }
  // A live session with the same URL has precedence. Agents keep one link per URL, so this session
  // acquires no shards until that one has ended.
  [[nodiscard]] bool has_duplicate_url() const { return has_duplicate_url_; }
  // It has joined, may acquire shards, and has seen a state in which every shard had an owner.
  [[nodiscard]] bool is_ready() const { return ready_; }
  [[nodiscard]] const ClusterState& get_cluster_state() const { return cluster_state_; }

 private:
  enum class Phase : std::uint8_t {
    kSteady,
    kDraining,       // Releasing `migrating_shards_`: recalling their leases.
    kClosing,        // Releasing: writing their buckets.
    kReadingAgents,  // Acquiring `migrating_shards_`: reading the previous owner's agents.
    kStoringAgents,  // Acquiring: writing those agents.
    kLoading,        // Acquiring: reading bucket records, one shard at a time.
    kFinished,
  };
  enum class JobKind : std::uint8_t { kNone, kProgress, kCatalogUpdate, kMigration };

  void update_duplicate_sessions();
  [[nodiscard]] ShardAssignment::State get_desired_state() const;
  std::optional<Job> create_next_job(Time now);
  [[nodiscard]] CatalogProgress get_progress() const;
  std::optional<Job> make_progress_job();
  void plan_migration(Time now);
  void plan_acquisition(int deficit, Time now);
  void plan_shutdown(Time now);
  // Returns as many of `shards` as can be written and loaded before their checks time out.
  [[nodiscard]] ShardSet select_batch(ShardSet shards) const;
  void drain_shards(ShardSet shards, Time now);
  void close_shards(Time now);
  std::optional<Job> make_migration_job(Time now);
  AssignmentUpdate release_shards();
  AssignmentUpdate acquire_shards();
  std::optional<Job> load_shards(Time now);
  void complete_migration_job(JobResult result, Time now);

  // Returns whether `time` has been reached. If not, schedules poll_job() for then.
  bool check_deadline(Time time, Time now);

  Coordinator& core_;
  ShardMigrator& migrator_ = core_.get_migrator();
  CatalogReplicator replicator_;
  ClockOffsetTracker clock_offsets_;
  ShardBalancer balancer_;
  ClusterState cluster_state_;
  ShardAssignment assignment_;  // As last committed.
  // nullopt until `cluster_state_` has this session.
  std::optional<std::vector<MemberSessionId>> duplicate_sessions_;
  bool has_duplicate_url_ = false;
  bool joined_ = false;
  bool ready_ = false;
  bool shutting_down_ = false;
  Time ownership_deadline_;
  Time deadline_ = kNever;
  Time retry_at_;

  JobKind in_flight_job_ = JobKind::kNone;
  ShardAssignment in_flight_assignment_;  // Replaces `assignment_` once committed.
  std::optional<CatalogUpdate> proposed_update_;
  // Written once the core has committed `commit_sequence_`.
  std::optional<CatalogProgress> pending_progress_;
  GroupCommitter::CommitSequence commit_sequence_ = 0;

  Phase phase_ = Phase::kSteady;
  ShardSet migrating_shards_;
  ShardSet drained_shards_;              // Their leases have been recalled.
  Time drain_deadline_;                  // When to stop waiting for those leases.
  ShardSet loaded_shards_;               // Restored and not yet served.
  std::size_t loaded_record_count_ = 0;  // Of `loaded_shards_`.
  ShardAssignment released_assignment_;  // The last one released.
  ShardAssignment source_assignment_;    // The last one acquired from.
  Duration source_clock_offset_{};
  Epoch last_epoch_ = 0;
  std::uint64_t release_count_ = 0;
  // Read and not yet restored.
  std::optional<std::vector<std::pair<BucketId, BucketRecord>>> pending_records_;
};

}  // namespace allot::coordinator
