#include "tests/sim/simulation/sim_cluster_coordinator.h"

#include "coordinator/runtime/cluster_runtime.h"

namespace allot::sim {

using namespace std::chrono_literals;
using coordinator::CatalogUpdate;
using coordinator::ClusterEvent;
using coordinator::StoreError;
using coordinator::WriteBatch;

// Delivers one session's cluster events in order, while the store is reachable.
class SimClusterCoordinator::Watch : public std::enable_shared_from_this<Watch> {
 public:
  explicit Watch(SimClusterCoordinator& process) : process_(process) {}

  void enqueue_event(const ClusterEvent& event) {
    queue_.push_back(event);
    schedule_delivery();
  }
  void start(std::function<void(ClusterEvent)> listener) {
    listener_ = std::move(listener);
    schedule_delivery();
  }

 private:
  void schedule_delivery() {
    if (!listener_) return;
    process_.schedule_action(process_.sample_store_delay(), [weak_watch = weak_from_this()] {
      if (const auto watch = weak_watch.lock()) watch->deliver_events();
    });
  }

  void deliver_events() {
    if (!process_.is_store_reachable()) return compact_events();
    for (ClusterEvent& event : std::exchange(queue_, {})) {
      for (coordinator::MemberSession& session : event.state.sessions)
        session.clock += process_.bug_injection_.clock_skew;
      listener_(std::move(event));
    }
  }

  // As etcd's compaction does to a disconnected watcher.
  void compact_events() {
    for (; queue_.size() > 1; queue_.pop_front()) {
      auto& updates = queue_[1].catalog_updates;
      updates.insert_range(updates.begin(), queue_[0].catalog_updates);
      queue_[1].has_gap = true;
    }
  }

  SimClusterCoordinator& process_;
  std::function<void(ClusterEvent)> listener_;
  std::deque<ClusterEvent> queue_;
};

// One member session on the FakeClusterStore, with the latency and failures of its process.
class SimClusterCoordinator::StoreSession final : public coordinator::ClusterStore {
 public:
  explicit StoreSession(SimClusterCoordinator& process)
      : process_(process), store_(process.store_), watch_(std::make_shared<Watch>(process)) {
    require_response();
    opened_ = store_.begin_session(process.get_url(),
                                   [weak_watch = std::weak_ptr(watch_)](const ClusterEvent& event) {
                                     if (const auto watch = weak_watch.lock())
                                       watch->enqueue_event(event);
                                   });
    clock_offset_ = opened_.clock - process.events_.get_time();
  }

  coordinator::Snapshot take_snapshot() override { return std::move(opened_.snapshot); }
  // The runtime reads the offset before it watches. Later reads only date the renewals.
  [[nodiscard]] Duration get_clock_offset() const override {
    return clock_offset_ + (is_watching_ ? process_.bug_injection_.deadline_error : Duration());
  }
  [[nodiscard]] coordinator::MemberSessionId get_session_id() const override {
    return opened_.session_id;
  }
  [[nodiscard]] std::shared_ptr<net::TlsContext> get_tls_context() const override {
    return nullptr;
  }
  void watch_cluster(std::function<void(ClusterEvent)> listener) override {
    is_watching_ = true;
    watch_->start(std::move(listener));
  }

  void commit(const WriteBatch& batch) override {
    process_.events_.record_trace(batch);
    ++process_.commit_count;
    WriteBatch written = batch;
    // A commit that times out may be written in part.
    if (!process_.is_store_reachable())
      std::erase_if(written.bucket_records,
                    [&](const auto&) { return process_.random_.next_bool(0.5); });
    execute_write([&] {
      store_.commit_batch(opened_.session_id, written);
      return true;
    });
  }

  void commit(const CatalogUpdate& update) override {
    execute_write([&] { return store_.append_catalog_update(update); });
  }

  void write_assignment(const coordinator::AssignmentUpdate& update) override {
    execute_write([&] { return store_.write_assignment(update); });
  }

  void end_session() override {
    execute_request([&] { store_.end_session(opened_.session_id); });
  }

  bool renew_session() override {
    const Time now = process_.events_.get_time();
    bool is_live = false;
    execute_request(
        [&] { is_live = store_.renew_session(opened_.session_id, now + clock_offset_); });
    return is_live;
  }

  std::vector<coordinator::AgentRecord> read_agents(
      coordinator::MemberSessionId session_id) override {
    require_response();
    if (process_.bug_injection_.store_drops_agents) return {};
    return store_.read_agents(session_id);
  }

  void read_shard(std::uint32_t shard, BucketVisitor visit) override {
    require_response();
    if (!process_.bug_injection_.store_drops_buckets) store_.read_shard(shard, visit);
  }

  void read_buckets(BucketVisitor /*visit*/) override {
    throw std::logic_error("a member reads buckets by shard");
  }
  WriteBatch read_page(Position& /*position*/) override {
    throw std::logic_error("backups are not simulated");
  }
  void write_identity(const coordinator::StoreIdentity& /*identity*/) override {
    throw std::logic_error("adoption is not simulated");
  }

 private:
  void require_response() {
    if (!process_.wait_for_store()) throw StoreError("the simulated request timed out");
  }

  // A request that times out may still have been executed.
  void execute_request(std::function_ref<void()> request) {
    const bool responds = process_.wait_for_store();
    if (responds || (store_.is_available() && process_.random_.next_bool(0.2))) request();
    if (!responds) throw coordinator::StoreOutcomeUnknown("the simulated write timed out");
  }

  // `write` returns false on a conflict.
  void execute_write(std::function_ref<bool()> write) {
    const bool is_live = store_.is_live(opened_.session_id);
    bool is_written = false;
    execute_request([&] { is_written = is_live && write(); });
    if (!is_live) throw StoreError("the simulated session has ended");
    if (!is_written) throw coordinator::StoreConflict("the simulated write conflicts");
  }

  SimClusterCoordinator& process_;
  FakeClusterStore& store_;
  std::shared_ptr<Watch> watch_;
  FakeClusterStore::OpenedSession opened_;
  Duration clock_offset_{};
  bool is_watching_ = false;
};

std::unique_ptr<coordinator::CoordinatorRuntime> SimClusterCoordinator::create_runtime(
    net::Loop& loop) {
  return std::make_unique<coordinator::ClusterRuntime>(
      loop, [this](const std::optional<StoreBinding>& /*binding*/) {
        return std::make_unique<StoreSession>(*this);
      });
}

bool SimClusterCoordinator::wait_for_store() {
  const bool responds = is_store_reachable();
  add_job_latency(responds ? sample_store_delay() : random_.next_in_range(1ms, 1s));
  return responds;
}

}  // namespace allot::sim
