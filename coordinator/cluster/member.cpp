#include "coordinator/cluster/member.h"

#include <algorithm>

#include "coordinator/core/catalog/catalog_updater.h"
#include "coordinator/core/shard_migrator.h"

namespace allot::coordinator {

Member::Member(Coordinator& core, MemberSessionId session_id, CatalogLogIndex log_index)
    : core_(core),
      replicator_(core, log_index),
      clock_offsets_(session_id),
      balancer_(session_id),
      assignment_{.id = session_id, .session_id = session_id} {}

void Member::handle_event(ClusterEvent event, Time now) {
  cluster_state_ = std::move(event.state);
  update_duplicate_sessions();
  replicator_.enqueue_updates(std::move(event.catalog_updates));
  clock_offsets_.apply_cluster_state(cluster_state_, event.has_gap, now);
  balancer_.apply_cluster_state(cluster_state_, now);
  migrator_.set_coordinators(get_live_urls(cluster_state_));
  core_.get_updater().erase_revisions(get_min_swept_generation(cluster_state_));
}

// Of two sessions with one URL, the later always sees the earlier in its first ClusterState, and
// defers to it. The earlier may see the later in its first state too, so among the sessions that
// have written kLeaving, the lowest id proceeds. A session that owns shards never defers.
void Member::update_duplicate_sessions() {
  const MemberSession* self = find_member_session(cluster_state_, assignment_.session_id);
  if (self == nullptr || !self->live) return;
  const bool is_deferring =
      has_duplicate_url_ || assignment_.state == ShardAssignment::State::kLeaving;
  std::vector<MemberSessionId> duplicates;
  for (const MemberSession& session : cluster_state_.sessions) {
    if (!assignment_.shards.empty() || !session.live || session.id == self->id ||
        session.url != self->url)
      continue;
    const bool may_be_earlier =
        !duplicate_sessions_ || std::ranges::contains(*duplicate_sessions_, session.id);
    if (may_be_earlier || (is_deferring && session.id < self->id)) duplicates.push_back(session.id);
  }
  has_duplicate_url_ = std::ranges::any_of(duplicates, [&](MemberSessionId session_id) {
    const ShardAssignment* assignment = find_assignment(cluster_state_, session_id);
    return session_id < assignment_.session_id || assignment == nullptr ||
           assignment->state != ShardAssignment::State::kLeaving || !assignment->shards.empty();
  });
  duplicate_sessions_ = std::move(duplicates);
}

// The other members count only assignments in state kOwned when they balance the shards.
ShardAssignment::State Member::get_desired_state() const {
  if (has_duplicate_url()) return ShardAssignment::State::kLeaving;
  return shutting_down_ ? assignment_.state : ShardAssignment::State::kOwned;
}

void Member::handle_renewal(Time started_at, Time now) {
  ownership_deadline_ =
      std::max(ownership_deadline_, started_at + subtract_drift_margin(kMemberSessionTtl));
  core_.set_ownership_deadline(ownership_deadline_, now);
}

bool Member::check_deadline(Time time, Time now) {
  if (now < time) deadline_ = std::min(deadline_, time);
  return now >= time;
}

std::optional<Member::Job> Member::poll_job(Time now) {
  deadline_ = kNever;
  if (cluster_state_.assignments.empty() || is_finished()) return std::nullopt;
  // The catalog must not change while bucket records are being written or loaded for a migration.
  if (is_migration_idle()) replicator_.apply_updates(cluster_state_, !joined_, now);

  ready_ |= joined_ && assignment_.state == ShardAssignment::State::kOwned && is_migration_idle() &&
            balancer_.get_unowned_assignments().empty();
  if (in_flight_job_ != JobKind::kNone || !is_connected(now) || !check_deadline(retry_at_, now))
    return std::nullopt;
  return create_next_job(now);
}

std::optional<Member::Job> Member::create_next_job(Time now) {
  if (proposed_update_) {
    in_flight_job_ = JobKind::kCatalogUpdate;
    return *std::exchange(proposed_update_, std::nullopt);
  }
  if (phase_ == Phase::kSteady && joined_) plan_migration(now);
  if (phase_ == Phase::kDraining &&
      (core_.is_drained(migrating_shards_) || check_deadline(drain_deadline_, now)))
    close_shards(now);
  std::optional<Job> job = is_migration_idle() ? make_progress_job() : make_migration_job(now);
  if (!job) return job;
  in_flight_job_ = is_migration_idle() ? JobKind::kProgress : JobKind::kMigration;
  if (const auto* update = std::get_if<AssignmentUpdate>(&*job))
    in_flight_assignment_ = update->local;
  return job;
}

// Preparing again for newly acquired shards must not decrease the progress already written.
CatalogProgress Member::get_progress() const {
  CatalogProgress progress = replicator_.get_progress();
  progress.prepared = std::max(progress.prepared, assignment_.progress.prepared);
  return progress;
}

std::optional<Member::Job> Member::make_progress_job() {
  if (!pending_progress_ && (!joined_ || get_progress() != assignment_.progress ||
                             get_desired_state() != assignment_.state)) {
    pending_progress_ = get_progress();
    commit_sequence_ = migrator_.get_committer().get_commit_sequence();
  }
  if (!pending_progress_ || !migrator_.get_committer().is_committed(commit_sequence_))
    return std::nullopt;
  AssignmentUpdate update{assignment_};
  update.local.state = get_desired_state();
  update.local.progress = *std::exchange(pending_progress_, std::nullopt);
  return update;
}

void Member::complete_job(JobResult result, Time now) {
  const JobKind job_kind = std::exchange(in_flight_job_, JobKind::kNone);
  const WriteResult::Kind kind = result.write_result.kind;
  if (kind == WriteResult::Kind::kFailed || kind == WriteResult::Kind::kUnknown)
    retry_at_ = now + kReportInterval;
  if (job_kind == JobKind::kCatalogUpdate)
    return replicator_.handle_write_result(std::move(result.write_result));
  if (job_kind == JobKind::kMigration) return complete_migration_job(std::move(result), now);
  if (kind != WriteResult::Kind::kCommitted) return;
  assignment_ = in_flight_assignment_;
  joined_ = true;
}

bool Member::can_propose() const {
  return joined_ && in_flight_job_ != JobKind::kCatalogUpdate &&
         replicator_.can_propose(cluster_state_);
}

void Member::propose_update(std::vector<CatalogOperation> operations, Time now) {
  const auto [assignment, first_shard] = find_shard(cluster_state_, 0);
  proposed_update_ = replicator_.propose_update(
      std::move(operations), cluster_state_,
      clock_offsets_.get_clock_offset(assignment.session_id) + first_shard.clock_offset, now);
}

void Member::abandon_update() {
  proposed_update_.reset();
  replicator_.abandon_update();
}

}  // namespace allot::coordinator
