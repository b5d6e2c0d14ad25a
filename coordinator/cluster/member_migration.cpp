// The part of Member that releases and acquires shards, one migration at a time.
#include <algorithm>

#include "coordinator/cluster/member.h"
#include "coordinator/core/catalog/catalog_updater.h"
#include "coordinator/core/shard_migrator.h"

namespace allot::coordinator {
namespace {

// Checks on a migrating shard wait while its records are written and loaded, so shards migrate in
// batches of about this many records.
constexpr std::size_t kMigrationBatchRecords = 16'384;
// Restoring records blocks all other checks.
constexpr std::size_t kMaxRestoresPerStep = 4096;

// Any member acquires shards that stay unowned this long, because the member that should may be
// dead, or too new to know that their owner is. Released shards wait longer, for a busy acquirer.
constexpr Duration kLostShardDelay = std::chrono::milliseconds(400);
constexpr Duration kReleasedShardDelay = std::chrono::seconds(2);

ShardSet get_first_shards(ShardSet shards, int count) {
  ShardSet selected;
  for (const std::uint32_t shard : shards) {
    if (selected.size() < count) selected |= ShardSet::make_single(shard);
  }
  return selected;
}

ShardAssignment::State to_released_state(HandoverState handover) {
  using enum ShardAssignment::State;
  if (handover.has_leases)
    return handover.state_lost ? kReleasedUnsavedWithLeases : kReleasedSavedWithLeases;
  return handover.state_lost ? kReleasedUnsaved : kReleasedSaved;
}

// Whether the session of the unserved `assignment` ended without releasing it.
bool is_owner_lost(const ShardAssignment& assignment) {
  return assignment.state == ShardAssignment::State::kOwned ||
         assignment.state == ShardAssignment::State::kLeaving;
}

// Removes `shards` from `assignment`, and returns them.
std::vector<OwnedShard> extract_shards(ShardAssignment& assignment, ShardSet shards) {
  const auto is_retained = [&](const OwnedShard& owned) { return !shards.contains(owned.shard); };
  const auto extracted = std::ranges::stable_partition(assignment.shards, is_retained);
  std::vector<OwnedShard> taken(extracted.begin(), extracted.end());
  assignment.shards.erase(extracted.begin(), extracted.end());
  return taken;
}

}  // namespace

void Member::plan_migration(Time now) {
  if (shutting_down_) return plan_shutdown(now);
  if (assignment_.state != ShardAssignment::State::kOwned || has_duplicate_url()) return;
  const int surplus =
      static_cast<int>(assignment_.shards.size()) - balancer_.get_target_shard_count();
  if (!balancer_.get_unowned_assignments().empty()) return plan_acquisition(-surplus, now);
  if (surplus <= 0 || !check_deadline(balancer_.get_rebalance_time(), now)) return;
  // A shard that is still recovering from a crash would start empty again.
  migrating_shards_ = select_batch(get_first_shards(migrator_.get_recovered_shards(), surplus));
  if (migrating_shards_) return drain_shards(migrating_shards_, now);
  deadline_ = std::min(deadline_, now + kReportInterval);
}

// Keeps serving the remaining shards while each batch is acquired.
void Member::plan_shutdown(Time now) {
  const ShardSet owned_shards = to_shard_set(assignment_);
  const ShardAssignment* stored = find_assignment(cluster_state_, assignment_.id);
  const bool is_release_pending =
      assignment_.state == ShardAssignment::State::kLeaving &&
      (stored == nullptr || stored->shards != assignment_.shards ||
       balancer_.get_unowned_assignments().contains(released_assignment_.id));
  if (balancer_.has_other_members() && is_release_pending) return;
  const ShardSet next =
      migrator_.get_recovered_shards() ? migrator_.get_recovered_shards() : owned_shards;
  migrating_shards_ = balancer_.has_other_members() ? select_batch(next) : next;
  drain_shards(owned_shards, now);
}

ShardSet Member::select_batch(ShardSet shards) const {
  const std::size_t count =
      assignment_.shards.size() * kMigrationBatchRecords / (core_.get_totals().key_count + 1);
  return get_first_shards(shards, static_cast<int>(std::max<std::size_t>(count, 1)));
}

void Member::drain_shards(ShardSet shards, Time now) {
  phase_ = Phase::kDraining;
  if (!(shards - drained_shards_)) return;
  drained_shards_ = shards;
  drain_deadline_ = now + kHandoverRecallTimeout;
  core_.drain_shards(shards, now);
}

void Member::close_shards(Time now) {
  phase_ = Phase::kClosing;
  drained_shards_ -= migrating_shards_;
  const HandoverState handover = migrator_.stop_serving(migrating_shards_, now);
  released_assignment_ = {.id = assignment_.session_id + ++release_count_,
                          .session_id = assignment_.session_id,
                          .state = to_released_state(handover),
                          .progress = get_progress()};
  pending_progress_.reset();
  commit_sequence_ = migrator_.get_committer().get_commit_sequence();
}

AssignmentUpdate Member::release_shards() {
  migrator_.release_shards(migrating_shards_);
  AssignmentUpdate update{assignment_};
  update.local.progress = released_assignment_.progress;
  if (migrating_shards_)
    update.released.emplace(released_assignment_).shards =
        extract_shards(update.local, migrating_shards_);
  if (shutting_down_) update.local.state = ShardAssignment::State::kLeaving;
  return update;
}

void Member::plan_acquisition(int deficit, Time now) {
  // Their records may be of any update in force, and acquiring them must not decrease progress.
  if (get_progress() != assignment_.progress ||
      assignment_.progress.applied < get_min_prepared_index(cluster_state_))
    return;
  for (const ShardAssignment& assignment : cluster_state_.assignments) {
    // The last acquisition changed it or found it changed, and that event has not yet arrived.
    const bool outdated =
        assignment.id == source_assignment_.id && assignment.version == source_assignment_.version;
    if (assignment.shards.empty() || is_served(cluster_state_, assignment) || outdated) continue;
    const bool lost = is_owner_lost(assignment);
    const Time available_at =
        std::max(balancer_.get_unowned_assignments().at(assignment.id),
                 lost ? clock_offsets_.get_session_expiry(assignment.session_id) : Time());
    if (!check_deadline(deficit > 0 ? available_at
                                    : available_at + (lost ? kLostShardDelay : kReleasedShardDelay),
                        now))
      continue;
    phase_ = Phase::kReadingAgents;
    source_assignment_ = assignment;
    source_clock_offset_ = clock_offsets_.get_clock_offset(assignment.session_id);
    migrating_shards_ =
        get_first_shards(to_shard_set(assignment),
                         deficit > 0 ? deficit : balancer_.get_target_shard_count() / 4 + 1);
    pending_progress_.reset();
    for (const ShardAssignment& other : cluster_state_.assignments) {
      for (const OwnedShard& owned : other.shards) last_epoch_ = std::max(last_epoch_, owned.epoch);
    }
    return;
  }
}

AssignmentUpdate Member::acquire_shards() {
  AssignmentUpdate update{.local = assignment_, .acquired_from = source_assignment_};
  CatalogProgress& progress = update.local.progress;
  progress.prepared = std::min(progress.prepared, source_assignment_.progress.prepared);
  progress.swept = std::min(progress.swept, source_assignment_.progress.swept);
  std::vector<OwnedShard> taken = extract_shards(*update.acquired_from, migrating_shards_);
  // Shards are announced in ascending order, and each announcement needs a higher epoch.
  std::ranges::sort(taken, {}, &OwnedShard::shard);
  for (const OwnedShard& owned : taken)
    update.local.shards.push_back(
        {owned.shard, ++last_epoch_, owned.clock_offset + source_clock_offset_});
  return update;
}

std::optional<Member::Job> Member::load_shards(Time now) {
  const std::uint32_t shard = *migrating_shards_;
  if (!pending_records_) return ReadShard{shard};
  for (std::size_t index = 0; index < kMaxRestoresPerStep && !pending_records_->empty();
       ++index, pending_records_->pop_back())
    core_.restore_bucket(pending_records_->back().first, pending_records_->back().second);
  deadline_ = now;
  if (!pending_records_->empty()) return std::nullopt;
  pending_records_.reset();
  migrating_shards_ -= ShardSet::make_single(shard);
  loaded_shards_ |= ShardSet::make_single(shard);
  // Each announcement costs a round trip with every agent.
  if (!migrating_shards_ || loaded_record_count_ >= kMigrationBatchRecords) {
    migrator_.start_serving(std::exchange(loaded_shards_, {}),
                            to_handover_state(source_assignment_),
                            source_assignment_.progress.swept, now);
    loaded_record_count_ = 0;
  }
  if (migrating_shards_) return ReadShard{*migrating_shards_};
  core_.get_updater().restart_preparation(now);
  phase_ = Phase::kSteady;
  return std::nullopt;
}

std::optional<Member::Job> Member::make_migration_job(Time now) {
  if (phase_ == Phase::kReadingAgents) return ReadAgents{source_assignment_.session_id};
  if (phase_ == Phase::kLoading) return load_shards(now);
  if (!migrator_.get_committer().is_committed(commit_sequence_)) return std::nullopt;
  return phase_ == Phase::kClosing ? release_shards() : acquire_shards();
}

void Member::complete_migration_job(JobResult result, Time now) {
  const WriteResult::Kind kind = result.write_result.kind;
  const bool is_write = phase_ == Phase::kClosing || phase_ == Phase::kStoringAgents;
  if (is_write && kind == WriteResult::Kind::kUnknown) {
    phase_ = Phase::kFinished;
  } else if (phase_ == Phase::kStoringAgents && kind == WriteResult::Kind::kConflict) {
    migrator_.release_shards(migrating_shards_);
    phase_ = Phase::kSteady;
  } else if (kind != WriteResult::Kind::kCommitted) {
    return;
  } else if (is_write) {
    assignment_ = in_flight_assignment_;
    const bool has_left =
        assignment_.state == ShardAssignment::State::kLeaving && assignment_.shards.empty();
    phase_ = phase_ == Phase::kStoringAgents ? Phase::kLoading
             : has_left                      ? Phase::kFinished
                                             : Phase::kSteady;
  } else if (phase_ == Phase::kReadingAgents) {
    for (AgentRecord& agent : result.agents) {
      if (agent.lost_at) *agent.lost_at -= source_clock_offset_;
    }
    migrator_.register_previous_agents(result.agents, migrating_shards_, now);
    commit_sequence_ = migrator_.get_committer().get_commit_sequence();
    phase_ = Phase::kStoringAgents;
  } else {
    migrator_.begin_load(
        *std::ranges::find(assignment_.shards, *migrating_shards_, &OwnedShard::shard),
        to_handover_state(source_assignment_), now);
    loaded_record_count_ += result.bucket_records.size();
    pending_records_ = std::move(result.bucket_records);
  }
}

}  // namespace allot::coordinator
