#include "coordinator/store/etcd/garbage_collector.h"

#include <algorithm>
#include <set>

#include "common/process/random.h"

namespace allot::coordinator::etcd {
namespace {

// How long an ended session's clock and agents remain after no assignment references it.
constexpr Duration kEndedSessionRetention = std::chrono::seconds(5);

// Returns the last log index that no session will read individually again, or 0.
CatalogLogIndex get_max_compactable_index(const ClusterState& state, CatalogLogIndex head) {
  return std::min({get_min_prepared_index(state), get_min_applied_index(state),
                   std::max<CatalogLogIndex>(head, 1) - 1});
}

bool should_compact_log(const std::vector<CatalogLogEntry>& log, CatalogLogIndex last_index) {
  constexpr std::uint64_t kEntryWeight = 16 << 10;
  constexpr std::uint64_t kMinWeight = 1 << 20;
  std::uint64_t weight = 0;
  for (const CatalogLogEntry& entry : log) {
    if (!entry.is_full_catalog && entry.log_index <= last_index)
      weight += entry.total_bytes + kEntryWeight;
  }
  return weight > kMinWeight && weight > log.front().total_bytes;
}

// Returns when to repeat a step that began at `start`, to limit it to about 5% of the time.
Time compute_next_run_time(Time start) { return now() + 20 * (now() - start); }

}  // namespace

void GarbageCollector::collect_garbage() {
  if (now() >= next_collection_at_) {
    next_collection_at_ = now() + kSessionRenewalInterval / 2;
    const ClusterStateCache cache(client_);
    const ClusterState state = cache.build_state();
    live_session_count_ = count_live_sessions(state);
    budget_index_.set_prepared_index(get_min_prepared_index(state));
    if (!is_session_live(state, session_id_)) return;
    compactor_.compact_if_due(client_, live_session_count_);
    erase_ended_sessions(state);
    collect_catalog_garbage(cache, state);
  }
  compact_bucket_log();
}

void GarbageCollector::compact_bucket_log() {
  const Time start = now();
  const std::uint64_t drop_version = budget_index_.get_drop_version();
  const bool purging = drop_version != purged_drop_version_ && start >= next_purge_at_;
  if (purging) {
    purged_drop_version_ = drop_version;
    bucket_log_.mark_all_for_purge();
  }
  for (std::uint32_t shard = 0; shard < kShardCount; ++shard) {
    if (bucket_log_.compact_if_due(client_, session_id_, shard))
      compactor_.compact_if_due(client_, live_session_count_);
  }
  if (purging) next_purge_at_ = compute_next_run_time(start);
}

void GarbageCollector::erase_ended_sessions(const ClusterState& state) {
  for (const ShardAssignment& assignment : state.assignments) {
    if (!assignment.shards.empty() || is_session_live(state, assignment.session_id)) continue;
    const std::string key = keys_.assignments + to_hex(assignment.id);
    client_.execute_txn(Txn().if_modified_at(key, assignment.version).erase({key}));
  }
  std::map<MemberSessionId, Time> unreferenced;
  for (const MemberSession& session : state.sessions) {
    if (session.live ||
        std::ranges::contains(state.assignments, session.id, &ShardAssignment::session_id))
      continue;
    const Time since = unreferenced[session.id] =
        unreferenced_since_.try_emplace(session.id, now()).first->second;
    if (now() - since < kEndedSessionRetention) continue;
    client_.execute_txn(Txn()
                            .erase({keys_.clocks + to_hex(session.id)})
                            .erase(make_prefix_range(keys_.get_agents_prefix(session.id))));
  }
  unreferenced_since_ = std::move(unreferenced);
}

void GarbageCollector::collect_catalog_garbage(const ClusterStateCache& cache,
                                               const ClusterState& state) {
  const Time start = now();
  if (start < next_catalog_collection_at_) return;
  const auto count_keys = [&](const std::string& prefix) -> std::uint64_t {
    const RangeRequest request{
        .range = make_prefix_range(prefix), .revision = cache.get_revision(), .count_only = true};
    return client_.read_range(request).count;
  };
  const std::uint64_t chunk_count = count_keys(keys_.chunks);
  const CatalogLogIndex last_index = get_max_compactable_index(state, cache.get_head_index());
  std::vector<std::uint64_t> inputs{cache.get_head_index(), last_index, staging_blob_id_,
                                    chunk_count, chunk_count > 0 ? count_keys(keys_.catalog) : 0};
  for (const MemberSession& session : state.sessions) {
    if (session.live) inputs.push_back(session.id);
  }
  if (inputs == last_catalog_inputs_) return;
  const std::vector<CatalogLogEntry> log = read_log_entries(client_, 0, cache.get_revision());
  if (chunk_count > 0) erase_orphaned_chunks(log, cache.get_revision(), state);
  next_catalog_collection_at_ = compute_next_run_time(start);
  // Any session could compact, but one is enough.
  if (std::ranges::find_if(state.sessions, &MemberSession::live)->id == session_id_)
    compact_catalog_log(log, cache.get_revision(), last_index);
  last_catalog_inputs_ = std::move(inputs);
}

// This races with publishing an entry: whichever transaction is second fails.
void GarbageCollector::erase_orphaned_chunks(const std::vector<CatalogLogEntry>& log,
                                             EtcdRevision revision, const ClusterState& state) {
  std::set<std::string> blob_prefixes;
  client_.scan_range(
      {.range = make_prefix_range(keys_.chunks), .revision = revision, .keys_only = true},
      [&](const KeyValue& key_value) {
        blob_prefixes.insert(key_value.key.substr(keys_.chunks.size(), 2 * (kHexDigits + 1)));
      });
  for (const CatalogLogEntry& entry : log) blob_prefixes.erase(entry.blob_prefix);
  for (const std::string& blob_prefix : blob_prefixes) {
    const MemberSessionId writer_id = parse_hex(blob_prefix);
    if (writer_id == session_id_ ? parse_hex(blob_prefix, kHexDigits + 1) == staging_blob_id_
                                 : is_session_live(state, writer_id))
      continue;
    client_.execute_txn(Txn()
                            .if_none_modified_after(make_prefix_range(keys_.catalog), revision)
                            .erase(make_prefix_range(keys_.chunks + blob_prefix)));
  }
}

void GarbageCollector::compact_catalog_log(const std::vector<CatalogLogEntry>& log,
                                           EtcdRevision revision, CatalogLogIndex last_index) {
  if (!should_compact_log(log, last_index)) return;
  const CatalogUpdate full_catalog = replay_catalog_log(client_, log, last_index, revision);
  const std::string live_key = keys_.live_sessions + to_hex(session_id_);
  CatalogEntry entry =
      stage_chunks(keys_, full_catalog, session_id_, get_secure_random(),
                   [&](Txn txn) { client_.execute_txn(txn.if_present(live_key)); });
  entry.is_full_catalog = true;
  const std::string key = keys_.catalog + to_hex(last_index);
  client_.execute_txn(make_publish_txn(keys_, last_index, entry)
                          .if_present(live_key)
                          .if_modified_at(key, log[last_index - log.front().log_index].mod_revision)
                          .erase({keys_.catalog, key}));
}

}  // namespace allot::coordinator::etcd
