#include "coordinator/store/etcd/cluster_watcher.h"

#include <ranges>

#include "common/process/log.h"

namespace allot::coordinator::etcd {
namespace {

// The session's renewals appear on its watch, so a watch that misses two has stalled.
constexpr Duration kWatchIdleTimeout = kSessionRenewalInterval * 12 / 5;

}  // namespace

InitialSnapshot read_initial_snapshot(EtcdClient& client) {
  return retry_on_compaction([&] {
    InitialSnapshot snapshot{ClusterStateCache(client)};
    const EtcdRevision revision = snapshot.state_cache.get_revision();
    const CatalogLogIndex log_index = get_min_prepared_index(snapshot.state_cache.build_state());
    const std::vector<CatalogLogEntry> log = read_log_entries(client, 0, revision);
    snapshot.catalog = replay_catalog_log(client, log, log_index, revision);
    if (log.back().log_index != snapshot.state_cache.get_head_index())
      throw_corrupt_store("the last catalog update is missing");
    for (const CatalogLogEntry& entry : log) {
      if (entry.log_index > log_index)
        snapshot.pending_updates.push_back(read_catalog_update(client, entry, revision));
    }
    return snapshot;
  });
}

ClusterWatcher::ClusterWatcher(EtcdEndpoints& endpoints, InitialSnapshot& snapshot,
                               MemberSessionId session_id, BudgetIndex& budget_index)
    : client_(endpoints),
      session_id_(session_id),
      budget_index_(budget_index),
      state_cache_(std::move(snapshot.state_cache)),
      initial_event_(ClusterEvent{state_cache_.build_state(), std::move(snapshot.pending_updates)}),
      log_index_(state_cache_.get_head_index()),
      revision_(state_cache_.get_revision()) {
  for (const CatalogUpdate& update : initial_event_->catalog_updates)
    budget_index_.apply_update(update);
}

void ClusterWatcher::start_watching(std::function<void(ClusterEvent)> listener) {
  listener_ = std::move(listener);
  task_.emplace(client_, std::chrono::milliseconds(50), [this] { run_watch(); });
}

// Watches until a request fails, and then throws. The next call resumes at the same revision.
void ClusterWatcher::run_watch() {
  if (failed_) return;
  if (initial_event_) notify_listener(*std::exchange(initial_event_, std::nullopt), revision_);
  const auto apply_message = [this](const EtcdResponse& message) {
    const auto is_same_revision = [](auto& a, auto& b) { return a.mod_revision == b.mod_revision; };
    for (const auto changes : message.key_values | std::views::chunk_by(is_same_revision)) {
      if (changes.front().mod_revision > revision_) apply_revision(changes);
    }
  };
  try {
    if (needs_resync_) resync_state();
    // Starts at an applied revision, because a watch that starts exactly at etcd's compacted
    // revision does not receive that revision's deletions.
    client_.watch_range(client_.get_keys().get_watch_range(), revision_, kWatchIdleTimeout,
                        apply_message);
  } catch (const CompactedError&) {
    needs_resync_ = true;
  } catch (const StoreError&) {
    throw;
  } catch (const std::runtime_error& error) {
    get_logger().error("{}", client_.get_endpoints().format_error("watch", error.what()));
    abort_session();
  }
}

void ClusterWatcher::resync_state() {
  ClusterStateCache cache(client_);
  ClusterEvent event{.state = cache.build_state(), .has_gap = true};
  for (const CatalogLogEntry& entry :
       read_log_entries(client_, log_index_ + 1, cache.get_revision())) {
    read_next_update(entry, event.catalog_updates);
  }
  state_cache_ = std::move(cache);
  needs_resync_ = false;
  notify_listener(std::move(event), state_cache_.get_revision());
}

// Applies the `changes` of one revision. If reading a catalog update fails, none is applied.
void ClusterWatcher::apply_revision(std::span<const KeyValue> changes) {
  ClusterEvent event;
  for (const KeyValue& key_value : changes) {
    if (key_value.deleted || !key_value.key.starts_with(client_.get_keys().catalog)) continue;
    const CatalogLogEntry entry = parse_log_entry(client_.get_keys(), key_value);
    if (entry.log_index > log_index_) read_next_update(entry, event.catalog_updates);
  }
  bool changed = !event.catalog_updates.empty();
  for (const KeyValue& key_value : changes)
    changed = state_cache_.apply_change(key_value) || changed;
  if (!changed) {
    revision_ = changes.front().mod_revision;
    return;
  }
  event.state = state_cache_.build_state();
  notify_listener(std::move(event), changes.front().mod_revision);
}

void ClusterWatcher::read_next_update(const CatalogLogEntry& entry,
                                      std::vector<CatalogUpdate>& updates) {
  if (entry.is_full_catalog || entry.log_index != log_index_ + updates.size() + 1) {
    throw std::runtime_error("this coordinator has missed catalog updates that were compacted");
  }
  updates.push_back(read_catalog_update(client_, entry, 0));
}

void ClusterWatcher::notify_listener(ClusterEvent event, EtcdRevision revision) {
  revision_ = revision;
  for (const CatalogUpdate& update : event.catalog_updates) {
    budget_index_.apply_update(update);
    log_index_ = update.log_index;
  }
  budget_index_.set_prepared_index(get_min_prepared_index(event.state));
  last_notified_state_ = event.state;
  listener_(std::move(event));
}

// A session without a watch would keep its shards, and block every catalog update.
void ClusterWatcher::abort_session() {
  failed_ = true;
  for (MemberSession& session : last_notified_state_.sessions) {
    if (session.id == session_id_) session = {.id = session_id_, .clock = session.clock};
  }
  listener_({.state = last_notified_state_, .has_gap = true});
}

}  // namespace allot::coordinator::etcd
