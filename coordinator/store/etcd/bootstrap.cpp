#include "coordinator/store/etcd/bootstrap.h"

#include <absl/cleanup/cleanup.h>

#include "common/process/random.h"
#include "coordinator/store/etcd/catalog_log.h"
#include "coordinator/store/etcd/etcd_bucket_log.h"
#include "coordinator/store/etcd/periodic_task.h"

namespace allot::coordinator::etcd {
namespace {

constexpr std::string_view kFormatPrefix = "allot ";
constexpr std::string_view kRestoringFormat = "allot restoring";

std::optional<std::string> read_format(EtcdClient& client, const KeyLayout& keys) {
  const EtcdResponse response = client.read_range({{keys.format}});
  return response.key_values.empty() ? std::nullopt : std::optional(response.key_values[0].value);
}

void reject_nested_prefix(EtcdClient& client) {
  const std::string& prefix = client.get_keys().prefix;
  for (std::size_t end = prefix.find('/'); end + 1 < prefix.size();
       end = prefix.find('/', end + 1)) {
    const KeyLayout outer(prefix.substr(0, end + 1));
    if (!read_format(client, outer).value_or("").starts_with(kFormatPrefix)) continue;
    throw std::runtime_error("its prefix lies inside that of the store " +
                             quote_untrusted(outer.prefix));
  }
}

void validate_format(const std::optional<std::string>& format) {
  if (format == kStoreFormat) return;
  if (format == kRestoringFormat) {
    throw std::runtime_error("a restore is in progress, or did not finish and must be repeated");
  }
  if (!format || !format->starts_with(kFormatPrefix)) {
    throw std::runtime_error("the prefix has keys that are not Allot's; choose another");
  }
  throw std::runtime_error(std::format(
      "its format is {}, and this coordinator reads {}; a newer one may have written it",
      quote_untrusted(*format), quote_untrusted(kStoreFormat)));
}

// Returns the transaction that makes the store usable, with all shards assigned to an ended
// session.
Txn make_bootstrap_txn(const KeyLayout& keys, const StoreIdentity& identity, CatalogEntry catalog,
                       CatalogLogIndex log_index, ShardAssignment::State state, Time clock) {
  ShardAssignment assignment{
      .session_id = generate_session_id(), .state = state, .progress = {log_index, log_index}};
  const Epoch epoch = get_secure_random() >> 8;
  for (std::uint32_t shard = 0; shard < kShardCount; ++shard)
    assignment.shards.push_back({shard, epoch});
  catalog.is_full_catalog = true;
  return make_publish_txn(keys, log_index, catalog)
      .put(keys.head, to_hex(log_index))
      .put(keys.identity, encode_identity(identity))
      .put(keys.clocks + to_hex(assignment.session_id), encode_clock(clock))
      .put(keys.assignments + to_hex(assignment.session_id), encode_assignment(assignment))
      .put(keys.format, kStoreFormat);
}

// Runs one restore. Meanwhile the format is kRestoringFormat, and its fence excludes others.
class Restorer {
 public:
  explicit Restorer(EtcdEndpoints& endpoints) : client_(endpoints), keys_(endpoints.keys) {}

  void restore_store(const Store::BatchSource& source) {
    reject_nested_prefix(client_);
    grant_etcd_lease(client_, session_id_);
    EtcdClient renewer(client_.get_endpoints());
    const PeriodicTask renewals(renewer, kSessionRenewalInterval,
                                [&] { renew_etcd_lease(renewer, session_id_); });
    const absl::Cleanup clean_up = [this] { clean_up_restore(); };
    acquire_fence();
    // Erases all keys except the format and the fences.
    fence_.write_txn(
        Txn()
            .erase({keys_.prefix, keys_.fences})
            .erase({get_successor_key(keys_.format), make_prefix_range(keys_.prefix).end_key}));
    write_contents(source);
  }

 private:
  // Waits for the etcd lease of a crashed restore to expire.
  void acquire_fence() {
    for (const Time deadline = now() + 2 * kMemberSessionTtl; now() < deadline;) {
      if (fence_.create_fencing_key(
              Txn().if_absent(make_prefix_range(keys_.prefix)).put(keys_.format, kRestoringFormat)))
        return;
      if (fence_.create_fencing_key(Txn()
                                        .if_equal(keys_.format, kRestoringFormat)
                                        .if_absent(make_prefix_range(keys_.fences))))
        return;
      if (const auto format = read_format(client_, keys_); format != kRestoringFormat) {
        validate_format(format);
        throw std::runtime_error("it already exists; leave out --restore, or use another prefix");
      }
      std::this_thread::sleep_for(kSessionRenewalInterval / 5);
    }
    throw std::runtime_error("another restore is in progress");
  }

  void write_contents(const Store::BatchSource& source) {
    CatalogReplayer replayer;
    Time clock;
    StoreId backup_id = 0;
    source([&](const WriteBatch& batch) {
      clock = std::max(clock, batch.clock);
      if (batch.store_id != 0) backup_id = batch.store_id;
      replayer.apply_update({.generation = batch.generation,
                             .deleted_budgets = batch.deleted_budgets,
                             .budgets = batch.budgets,
                             .overrides = batch.overrides});
    });
    CatalogUpdate full_catalog = std::move(replayer).take_catalog();
    full_catalog.catalog_version = get_secure_random() | 1;
    write_bucket_records(source, BudgetIndex(full_catalog));
    const CatalogEntry entry = stage_chunks(keys_, full_catalog, session_id_, 1,
                                            [&](Txn txn) { fence_.write_txn(std::move(txn)); });
    const StoreIdentity identity = make_restored_identity(backup_id, get_wall_time());
    if (!fence_.try_write_txn(make_bootstrap_txn(keys_, identity, entry, 1,
                                                 ShardAssignment::State::kReleasedUnsavedWithLeases,
                                                 clock))) {
      throw std::runtime_error("some of its keys were erased during the restore");
    }
  }

  // A second pass, since a record's shard depends on its budget's name, which may be later in
  // `source`.
  void write_bucket_records(const Store::BatchSource& source, const BudgetIndex& budget_index) {
    constexpr std::size_t kRecordsPerAppend = 32'768;
    EtcdBucketLog bucket_log(budget_index);
    EtcdBucketLog::BucketWrites records;
    Txn txn;
    source([&](const WriteBatch& batch) {
      records.append_range(batch.bucket_records);
      if (records.size() < kRecordsPerAppend) return;
      bucket_log.append_records(std::exchange(records, {}), keys_, fence_, txn);
    });
    bucket_log.append_records(records, keys_, fence_, txn);
    fence_.write_txn(std::move(txn));
  }

  // Erases all keys of a failed restore, and revokes the etcd lease.
  void clean_up_restore() {
    try {
      client_.execute_txn(Txn()
                              .if_equal(keys_.format, kRestoringFormat)
                              .if_present(keys_.fences + to_hex(session_id_))
                              .erase(make_prefix_range(keys_.prefix)));
      revoke_etcd_lease(client_, session_id_);
    } catch (const StoreError&) {  // NOLINT(bugprone-empty-catch): the next restore cleans up.
    }
  }

  EtcdClient client_;
  const KeyLayout& keys_;
  MemberSessionId session_id_ = generate_session_id();
  Fence fence_{client_, session_id_};
};

}  // namespace

void ensure_store(EtcdClient& client, StoreOrigin origin) {
  const KeyLayout& keys = client.get_keys();
  std::optional<std::string> format = read_format(client, keys);
  if (!format) {
    if (!client.get_endpoints().may_create) throw_store_missing();
    reject_nested_prefix(client);
    const Time clock(std::chrono::hours(24));
    const StoreIdentity identity = make_new_identity(origin, get_wall_time());
    client.execute_txn(
        make_bootstrap_txn(keys, identity, {}, 0, ShardAssignment::State::kReleasedSaved, clock)
            .if_absent(make_prefix_range(keys.prefix)));
    format = read_format(client, keys);
  }
  validate_format(format);
  if (!client.read_range({{keys.identity}}).key_values.empty()) return;
  client.execute_txn(Txn()
                         .if_equal(keys.format, kStoreFormat)
                         .if_absent({keys.identity})
                         .put(keys.identity, encode_identity(make_migrated_identity())));
}

void restore_store(EtcdEndpoints& endpoints, const Store::BatchSource& source) {
  Restorer(endpoints).restore_store(source);
}

}  // namespace allot::coordinator::etcd
