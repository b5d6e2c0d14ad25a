#include "tests/sim/simulation/fake_cluster_store.h"

#include <algorithm>

namespace allot::sim {

using coordinator::CatalogUpdate;
using coordinator::ShardAssignment;
using coordinator::WriteBatch;

FakeClusterStore::FakeClusterStore(EventQueue& events, Random& random)
    : events_(events), random_(random) {
  constexpr MemberSessionId kFirstSessionId = 1;
  cluster_state_.identity.id = FakeStore::kStoreId;
  cluster_state_.sessions.push_back({.id = kFirstSessionId, .clock = EventQueue::kStartTime});
  ShardAssignment all{.id = kFirstSessionId,
                      .session_id = kFirstSessionId,
                      .state = ShardAssignment::State::kReleasedSaved};
  for (const std::uint32_t shard : ShardSet::make_full()) all.shards.push_back({shard, 1});
  put_assignment(all);
}

FakeClusterStore::OpenedSession FakeClusterStore::begin_session(const std::string& url,
                                                                Listener listener) {
  const auto [assignment, first] = find_shard(cluster_state_, 0);
  OpenedSession opened{
      random_.next_bits() | 1U,
      find_member_session(cluster_state_, assignment.session_id)->clock + first.clock_offset};
  const auto applied_end = catalog_updates_.begin() +
                           static_cast<std::ptrdiff_t>(get_min_prepared_index(cluster_state_));
  FakeStore catalog;
  std::for_each(catalog_updates_.begin(), applied_end,
                [&](const CatalogUpdate& each) { catalog.apply_update(each); });
  opened.snapshot = catalog.open();
  opened.snapshot.log_index = get_min_prepared_index(cluster_state_);
  cluster_state_.sessions.push_back({opened.session_id, true, url, opened.clock});
  publish_event();
  listener({cluster_state_, {applied_end, catalog_updates_.end()}});
  live_sessions_[opened.session_id].listener = std::move(listener);
  extend_session(opened.session_id);
  return opened;
}

// etcd looks for expired leases twice a second.
void FakeClusterStore::extend_session(MemberSessionId session_id) {
  const Time expires_at = live_sessions_.at(session_id).expires_at =
      events_.get_time() + coordinator::kMemberSessionTtl +
      random_.next_in_range({}, std::chrono::milliseconds(500));
  events_.schedule_at(expires_at, [this, session_id, expires_at] {
    if (is_available() && live_sessions_.contains(session_id) &&
        live_sessions_.at(session_id).expires_at == expires_at)
      end_session(session_id);
  });
}

bool FakeClusterStore::renew_session(MemberSessionId session_id, Time clock) {
  if (!live_sessions_.contains(session_id)) return false;
  extend_session(session_id);
  std::ranges::find(cluster_state_.sessions, session_id, &coordinator::MemberSession::id)->clock =
      clock;
  publish_event();
  return true;
}

void FakeClusterStore::end_session(MemberSessionId session_id) {
  if (live_sessions_.erase(session_id) == 0) return;
  std::ranges::find(cluster_state_.sessions, session_id, &coordinator::MemberSession::id)->live =
      false;
  publish_event();
}

void FakeClusterStore::lose_quorum(Duration duration) {
  unavailable_until_ = std::max(unavailable_until_, events_.get_time() + duration);
  events_.schedule_at(unavailable_until_, [this] {
    for (const auto& [session_id, live] : live_sessions_) extend_session(session_id);
  });
}

void FakeClusterStore::commit_batch(MemberSessionId session_id, const WriteBatch& batch) {
  agent_stores_[session_id].apply_batch(
      {.agents = batch.agents, .deleted_agents = batch.deleted_agents});
  bucket_store_.apply_batch({.bucket_records = batch.bucket_records});
}

void FakeClusterStore::read_shard(std::uint32_t shard,
                                  coordinator::Store::BucketVisitor visit) const {
  for (const auto& [bucket, record] : bucket_store_.buckets) {
    if (compute_shard(shard_seeds_.at(bucket.budget), bucket.key) == shard) visit(bucket, record);
  }
}

bool FakeClusterStore::append_catalog_update(const CatalogUpdate& update) {
  if (update.log_index != catalog_updates_.size() + 1) return false;
  for (const coordinator::BudgetRecord& record : update.budgets)
    shard_seeds_[record.id] = compute_shard_seed(record.revisions.back().budget->name);
  publish_event({catalog_updates_.emplace_back(update)});
  return true;
}

bool FakeClusterStore::write_assignment(const coordinator::AssignmentUpdate& update) {
  if (const auto& source = update.acquired_from) {
    const ShardAssignment* found = find_assignment(cluster_state_, source->id);
    if (found == nullptr || found->version != source->version) return false;
    put_assignment(*source);
  }
  if (update.released) put_assignment(*update.released);
  put_assignment(update.local);
  publish_event();
  return true;
}

void FakeClusterStore::put_assignment(ShardAssignment assignment) {
  assignment.version = ++version_;
  std::erase_if(cluster_state_.assignments,
                [&](const ShardAssignment& old) { return old.id == assignment.id; });
  cluster_state_.assignments.push_back(std::move(assignment));
}

void FakeClusterStore::publish_event(std::vector<CatalogUpdate> updates) {
  std::erase_if(cluster_state_.assignments, [&](const ShardAssignment& each) {
    return each.shards.empty() && !is_served(cluster_state_, each);
  });
  std::erase_if(cluster_state_.sessions, [&](const coordinator::MemberSession& session) {
    return !session.live && std::ranges::count(cluster_state_.assignments, session.id,
                                               &ShardAssignment::session_id) == 0;
  });
  const coordinator::ClusterEvent event{cluster_state_, std::move(updates)};
  for (const auto& [session_id, live] : live_sessions_) live.listener(event);
}

}  // namespace allot::sim
