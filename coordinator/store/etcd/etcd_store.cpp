#include "coordinator/store/etcd/etcd_store.h"

#include <absl/cleanup/cleanup.h>

#include "common/process/random.h"
#include "coordinator/store/etcd/backup_page_reader.h"
#include "coordinator/store/etcd/bootstrap.h"
#include "coordinator/store/etcd/cluster_watcher.h"
#include "coordinator/store/etcd/garbage_collector.h"

namespace allot::coordinator::etcd {
namespace {

using namespace std::chrono_literals;

void validate_store_binding(const ClusterStateCache& cache, const StoreBinding& binding) {
  const StoreIdentity identity = cache.build_state().identity;
  // A new store's first catalog update creates its first budgets.
  if (may_replace_catalog(identity, cache.get_head_index() != 0, binding, get_wall_time())) return;
  throw std::runtime_error(std::format(
      "its id is {:016x}, and this coordinator's budgets are from store {:016x}; delete it and "
      "restore a backup, or run `allotctl adopt` at one of its coordinators to accept it",
      identity.id, binding.store_id));
}

class EtcdStore final : public ClusterStore {
 public:
  EtcdStore(std::shared_ptr<EtcdEndpoints> endpoints, const std::string& advertised_url,
            StoreOrigin origin, const StoreBinding& binding)
      : endpoints_(std::move(endpoints)),
        clock_offset_(join_cluster(advertised_url, origin, binding)) {}

  [[nodiscard]] MemberSessionId get_session_id() const override { return session_id_; }
  [[nodiscard]] Duration get_clock_offset() const override { return clock_offset_; }
  [[nodiscard]] std::shared_ptr<net::TlsContext> get_tls_context() const override {
    return endpoints_->tls;
  }
  Snapshot take_snapshot() override {
    CatalogUpdate& catalog = snapshot_.catalog;
    return {.generation = catalog.generation,
            .catalog_version = catalog.catalog_version,
            .budgets = std::move(catalog.budgets),
            .overrides = std::move(catalog.overrides),
            .log_index = catalog.log_index,
            .identity = identity_at_open_};
  }

  void watch_cluster(std::function<void(ClusterEvent)> listener) override {
    watcher_.start_watching(std::move(listener));
  }

  void commit(const WriteBatch& batch) override {
    std::map<Incarnation, const AgentRecord*> agents;
    for (const AgentRecord& agent : batch.agents) agents[agent.incarnation] = &agent;
    for (const Incarnation incarnation : batch.deleted_agents) agents[incarnation] = nullptr;
    Txn txn;
    for (const auto& [incarnation, agent] : agents) {
      fence_.flush_if_full(txn);
      const std::string key = keys_.get_agents_prefix(session_id_) + to_hex(incarnation);
      agent == nullptr ? txn.erase({key}) : txn.put(key, encode_agent(*agent));
    }
    bucket_log_.append_records(batch.bucket_records, keys_, fence_, txn);
    fence_.write_txn(std::move(txn));
    if (bucket_log_.is_any_compaction_due()) garbage_collector_.trigger_collection();
  }

  void commit(const CatalogUpdate& update) override {
    staging_blob_id_ = get_secure_random();
    const absl::Cleanup clear_staging_id = [this] { staging_blob_id_ = 0; };
    const auto write_if_next = [&](Txn txn) {
      write_or_throw_conflict(txn.if_equal(keys_.head, to_hex(update.log_index - 1)),
                              "another coordinator has changed the budgets");
    };
    CatalogEntry entry;
    try {
      entry = stage_chunks(keys_, update, session_id_, staging_blob_id_, write_if_next);
    } catch (const StoreOutcomeUnknown& error) {
      throw StoreError(error.what());  // Unpublished chunks have no effect.
    }
    write_if_next(
        make_publish_txn(keys_, update.log_index, entry).put(keys_.head, to_hex(update.log_index)));
    budget_index_.apply_update(update);
  }

  void write_identity(const StoreIdentity& identity) override {
    fence_.write_txn(Txn().put(keys_.identity, encode_identity(identity)));
  }

  void write_assignment(const AssignmentUpdate& update) override {
    Txn txn;
    txn.put(get_assignment_key(update.local), encode_assignment(update.local));
    if (const auto& released = update.released) {
      txn.if_absent({get_assignment_key(*released)})
          .put(get_assignment_key(*released), encode_assignment(*released));
    }
    if (const auto& source = update.acquired_from) {
      const std::string key = get_assignment_key(*source);
      txn.if_present(key).if_modified_at(key, static_cast<EtcdRevision>(source->version));
      source->shards.empty() ? txn.erase({key}) : txn.put(key, encode_assignment(*source));
    }
    bucket_log_.set_owned_shards(update.local.shards);
    write_or_throw_conflict(std::move(txn), "another coordinator has changed a shard assignment");
  }

  void end_session() override { revoke_etcd_lease(writer_, session_id_); }

  std::vector<AgentRecord> read_agents(MemberSessionId session_id) override {
    const std::string prefix = keys_.get_agents_prefix(session_id);
    const auto read = [&] {
      std::vector<AgentRecord> agents;
      reader_.scan_range({.range = make_prefix_range(prefix), .limit = 2048},
                         [&](const KeyValue& key_value) {
                           agents.emplace_back(decode_agent(key_value.value)).incarnation =
                               parse_hex(key_value.key, prefix.size());
                         });
      return agents;
    };
    return endpoints_->with_store_errors("read", [&] { return retry_on_compaction(read); });
  }

  void read_shard(std::uint32_t shard, BucketVisitor visit) override {
    endpoints_->with_store_errors("read", [&] { bucket_log_.read_shard(reader_, shard, visit); });
  }

  void read_buckets(BucketVisitor visit) override {
    for (std::uint32_t shard = 0; shard < kShardCount; ++shard) read_shard(shard, visit);
  }

  WriteBatch read_page(Position& position) override {
    const BackupPageReader reader{reader_, budget_index_, bucket_log_, session_id_, clock_offset_};
    WriteBatch page = endpoints_->with_store_errors("read", [&] {
      return position.partition < kShardCount ? reader.read_bucket_page(position)
                                              : reader.read_catalog_page(position);
    });
    page.store_id = identity_at_open_.id;
    return page;
  }

  bool renew_session() override { return !watcher_.has_failed() && renew_membership(renewer_); }

 private:
  // Creates the store if necessary, adds the session to the cluster state and creates its fencing
  // key. Returns the offset of the session's clock.
  Duration join_cluster(const std::string& advertised_url, StoreOrigin origin,
                        const StoreBinding& binding) {
    ensure_store(writer_, origin);
    // An attempt fails only if another session has joined, or the identity has changed.
    for (std::size_t attempt = 0; attempt <= kMaxMembers; ++attempt) {
      const ClusterStateCache cache(writer_);
      const ClusterState state = cache.build_state();
      if (count_live_sessions(state) >= kMaxMembers) break;
      validate_store_binding(cache, binding);
      if (attempt == 0) grant_etcd_lease(writer_, session_id_);
      const Time clock = get_shard_clock(state, 0).min_time;
      const Duration clock_offset = clock - now();
      if (fence_.create_fencing_key(
              Txn()
                  .if_equal(keys_.format, kStoreFormat)
                  .if_none_modified_after({keys_.identity}, cache.get_revision())
                  .if_none_created_after(make_prefix_range(keys_.live_sessions),
                                         cache.get_revision())
                  .put(live_key_, advertised_url, session_id_)
                  .put(clock_key_, encode_clock(clock)))) {
        return clock_offset;
      }
    }
    throw std::runtime_error(
        std::format("it has {} coordinators, which is the maximum", kMaxMembers));
  }

  // As renew_session(), through the calling thread's `client`.
  bool renew_membership(EtcdClient& client) const {
    const EtcdClient::RetryPolicy retry_policy{300ms, now() + 1s};
    const std::string clock_value = encode_clock(now() + clock_offset_);
    // if_less() prevents a delayed attempt from setting the clock back.
    const Txn clock_txn = Txn()
                              .if_present(live_key_)
                              .if_less(clock_key_, clock_value)
                              .put(clock_key_, clock_value)
                              .else_read({{live_key_}});
    for (;;) {
      const EtcdResponse lease_response = renew_etcd_lease(client, session_id_, retry_policy);
      if (lease_response.ttl.count() <= 0) return false;
      const EtcdRevision latest_revision = endpoints_->latest_revision;
      const EtcdResponse clock_response = client.execute_txn(clock_txn, retry_policy);
      // A lower revision means that etcd was restored, and has lost writes.
      if (clock_response.revision < latest_revision) return false;
      if (!clock_response.succeeded && clock_response.key_values.empty()) return false;
      // A deposed leader may still renew a lease, but it cannot write.
      if (clock_response.raft_term == lease_response.raft_term) return true;
    }
  }

  InitialSnapshot read_snapshot_while_renewing() {
    EtcdClient renewer(*endpoints_);
    const PeriodicTask renewals(renewer, kSessionRenewalInterval,
                                [&] { renew_membership(renewer); });
    try {
      return read_initial_snapshot(reader_);
    } catch (const StoreError&) {
      throw;
    } catch (const std::runtime_error&) {
      // Otherwise each retry would leave a session in the cluster state.
      revoke_etcd_lease(writer_, session_id_);
      writer_.execute_txn(Txn().erase({clock_key_}));
      throw;
    }
  }

  [[nodiscard]] std::string get_assignment_key(const ShardAssignment& assignment) const {
    return keys_.assignments + to_hex(assignment.id);
  }

  void write_or_throw_conflict(Txn txn, std::string_view error_message) {
    if (!fence_.try_write_txn(std::move(txn)))
      throw StoreConflict(endpoints_->format_error("write", error_message));
  }

  std::shared_ptr<EtcdEndpoints> endpoints_;
  const KeyLayout& keys_ = endpoints_->keys;
  const MemberSessionId session_id_ = generate_session_id();
  const std::string live_key_ = keys_.live_sessions + to_hex(session_id_);
  const std::string clock_key_ = keys_.clocks + to_hex(session_id_);
  EtcdClient writer_{*endpoints_};
  EtcdClient reader_{*endpoints_};
  EtcdClient renewer_{*endpoints_};
  Fence fence_{writer_, session_id_};
  const Duration clock_offset_;
  InitialSnapshot snapshot_ = read_snapshot_while_renewing();
  const StoreIdentity identity_at_open_ = snapshot_.state_cache.build_state().identity;
  std::atomic<std::uint64_t> staging_blob_id_ = 0;
  BudgetIndex budget_index_{snapshot_.catalog};
  EtcdBucketLog bucket_log_{budget_index_};
  // These two run threads, so they are destroyed first.
  ClusterWatcher watcher_{*endpoints_, snapshot_, session_id_, budget_index_};
  GarbageCollector garbage_collector_{*endpoints_, session_id_, budget_index_, bucket_log_,
                                      staging_blob_id_};
};

}  // namespace
}  // namespace allot::coordinator::etcd

namespace allot::coordinator {

std::unique_ptr<ClusterStore> open_etcd_store(const EtcdOptions& options,
                                              const std::string& advertised_url, StoreOrigin origin,
                                              const StoreBinding& binding) {
  const auto endpoints = std::make_shared<etcd::EtcdEndpoints>(options);
  return endpoints->with_store_errors("open", [&] {
    return std::make_unique<etcd::EtcdStore>(endpoints, advertised_url, origin, binding);
  });
}

void restore_etcd_store(const EtcdOptions& options, const Store::BatchSource& source) {
  etcd::EtcdEndpoints endpoints(options);
  endpoints.with_store_errors("restore", [&] { etcd::restore_store(endpoints, source); });
}

}  // namespace allot::coordinator
