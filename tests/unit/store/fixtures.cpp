#include "tests/unit/store/fixtures.h"

#include <condition_variable>
#include <format>
#include <random>

#include "common/budget/serialization.h"
#include "common/process/clock.h"
#include "coordinator/store/backup/backup_manager.h"
#include "coordinator/store/etcd/etcd_client.h"

namespace allot::coordinator {

BudgetRecord make_budget_record(const std::string& name, BudgetId id,
                                const std::vector<int>& limits) {
  BudgetRecord record{.id = id};
  for (const int limit : limits) {
    const Budget budget = parse_budget_json(name, R"({"limit":)" + std::to_string(limit) + "}");
    record.revisions.push_back(
        {id + limit, Time(limit * 1s), std::make_shared<Budget>(budget), limit > 1});
  }
  return record;
}

std::string make_random_bytes(std::size_t size, std::uint64_t seed) {
  std::minstd_rand random(seed + 1);
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random() >> 8);
  return bytes;
}

BucketRecordMap read_bucket_records(Store& store) {
  BucketRecordMap result;
  store.read_buckets([&](const BucketId& id, const BucketRecord& record) { result[id] = record; });
  return result;
}

std::vector<std::string> describe_catalog(const std::vector<BudgetRecord>& budgets,
                                          const std::vector<OverrideDelta>& overrides) {
  std::vector<std::string> lines;
  for (const BudgetRecord& budget : budgets) {
    for (const Revision& revision : budget.revisions) {
      lines.push_back(std::format("{} {} {} {} {} {}", revision.budget->name, budget.id,
                                  revision.generation,
                                  revision.effective_at.time_since_epoch().count(), revision.reset,
                                  to_json(*revision.budget)));
    }
  }
  for (const OverrideDelta& delta : overrides) {
    lines.push_back(delta.budget + ' ' + delta.key +
                    (delta.limit_spec ? to_json(*delta.limit_spec) : ""));
  }
  return lines;
}

std::string create_backup(Store& store, const std::function<void()>& between_chunks) {
  BackupManager backups(store);
  std::string bytes;
  for (std::optional<BackupManager::Cursor> next;; between_chunks()) {
    const BackupManager::BackupChunk chunk =
        backups.read_chunk(next, now() + store.get_clock_offset()).value();
    bytes += chunk.bytes;
    next = chunk.next_cursor;
    if (!next) return bytes;
  }
}

EtcdOptions make_etcd_options(const test::EtcdCluster& etcd, const std::string& prefix) {
  const test::Certificate& certificate = etcd.get_client_certificate();
  return {net::Url::parse_list(etcd.get_urls()), prefix, etcd.get_ca_file(), certificate.cert_file,
          certificate.key_file};
}

std::map<std::string, std::size_t> read_key_sizes(const test::EtcdCluster& etcd,
                                                  const std::string& prefix) {
  etcd::EtcdEndpoints endpoints(make_etcd_options(etcd));
  std::map<std::string, std::size_t> sizes;
  etcd::EtcdClient(endpoints).scan_range(
      {etcd::make_prefix_range(prefix)},
      [&](const etcd::KeyValue& key_value) { sizes[key_value.key] = key_value.value.size(); });
  return sizes;
}

std::size_t count_stored_bytes(const test::EtcdCluster& etcd, const std::string& prefix) {
  std::size_t bytes = 0;
  for (const auto& [key, size] : read_key_sizes(etcd, prefix)) bytes += key.size() + size;
  return bytes;
}

TestMember::TestMember(const EtcdOptions& options, bool watching)
    : store_(open_etcd_store(options, "http://member")) {
  snapshot = store_->take_snapshot();
  log_index_ = snapshot.log_index;
  assignment = {.id = store_->get_session_id(),
                .session_id = store_->get_session_id(),
                .progress = {log_index_, log_index_}};
  if (watching) start_watching();
  renewal_thread_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    while (!std::condition_variable_any().wait_for(lock, stop, kSessionRenewalInterval,
                                                   [&] { return stop.stop_requested(); })) {
      try {
        store_->renew_session();
      } catch (const StoreError&) {  // NOLINT(bugprone-empty-catch): the next may succeed.
      }
    }
  });
}

void TestMember::start_watching() {
  store_->watch_cluster([this](ClusterEvent event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(std::move(event));
  });
}

std::vector<ClusterEvent> TestMember::get_events() const {
  const std::lock_guard lock(mutex_);
  return events_;
}

ClusterState TestMember::get_cluster_state() const {
  ClusterState state;
  EXPECT_TRUE(test::wait_until([&] {
    const std::lock_guard lock(mutex_);
    if (!events_.empty()) state = events_.back().state;
    return !events_.empty();
  }));
  return state;
}

bool TestMember::is_session_live(MemberSessionId session_id) const {
  return std::ranges::any_of(get_cluster_state().sessions, [&](const MemberSession& session) {
    return session.id == session_id && session.live;
  });
}

std::vector<CatalogUpdate> TestMember::wait_for_updates(CatalogLogIndex log_index) const {
  std::vector<CatalogUpdate> result;
  std::size_t next = 0;
  EXPECT_TRUE(test::wait_until([&] {
    const std::lock_guard lock(mutex_);
    for (; next < events_.size(); ++next) {
      std::ranges::copy(events_[next].catalog_updates, std::back_inserter(result));
    }
    return !result.empty() && result.back().log_index >= log_index;
  }));
  return result;
}

MemberSessionId TestMember::acquire_all_shards() {
  MemberSessionId previous_owner = 0;
  for (ShardAssignment& other : get_cluster_state().assignments) {
    if (other.id == assignment.id || other.shards.empty()) continue;
    std::ranges::move(std::exchange(other.shards, {}), std::back_inserter(assignment.shards));
    store_->write_assignment({.local = assignment, .acquired_from = other});
    previous_owner = other.session_id;
  }
  return previous_owner;
}

void TestMember::propose_update(CatalogUpdate update) {
  update.log_index = log_index_ + 1;
  store_->commit(update);
  ++log_index_;
}

void TestMember::apply_update(CatalogUpdate update) {
  propose_update(std::move(update));
  assignment.progress = {log_index_, log_index_};
  store_->write_assignment({.local = assignment});
}

}  // namespace allot::coordinator
