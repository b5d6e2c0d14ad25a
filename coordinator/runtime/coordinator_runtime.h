#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>

#include "common/base/latency_histogram.h"
#include "common/net/loop.h"
#include "common/net/tls.h"
#include "common/net/worker.h"
#include "coordinator/cluster/cluster_state.h"
#include "coordinator/core/coordinator.h"
#include "coordinator/runtime/catalog_request.h"
#include "coordinator/store/backup/backup_manager.h"

namespace allot::coordinator {

// Further requests are rejected.
inline constexpr std::size_t kMaxQueuedCatalogRequests = 1024;

struct StoreCounters {
  std::uint64_t commit_count = 0;
  std::uint64_t failure_count = 0;
  LatencyHistogram commit_latency;
};

// Further agents are also rejected, but neither listed nor logged.
inline constexpr std::size_t kMaxRejectedAgents = 100'000;
// How long an agent stays listed after its last connection attempt.
inline constexpr Duration kRejectionRetention = std::chrono::seconds(30);

// The agents that were rejected because their budgets are from another store.
class RejectedAgentTable {
 public:
  // Returns true if this adds the agent to the list.
  bool record_rejection(const Hello& hello, Time now);
  void erase(Incarnation incarnation) { rows_.erase(incarnation); }
  // Sorted by name.
  [[nodiscard]] std::vector<AgentStatus> list_agents(Time now) const;

 private:
  struct Row {
    std::string name;
    std::string version;
    Time rejected_at;

    [[nodiscard]] bool is_expired(Time now) const {
      return now - rejected_at >= kRejectionRetention;
    }
  };

  std::map<Incarnation, Row> rows_;
  Time next_sweep_at_;
};

// Drives the core on one event loop, and its commits on a worker thread. Each iteration flushes the
// core's frames, starts a commit and sets the timer, so all three are batched. Not thread-safe.
class CoordinatorRuntime {
 public:
  using FrameSender = std::function<void(LinkId, const CoordinatorFrame&)>;

  struct BackupResult {
    std::optional<BackupManager::BackupChunk> chunk;  // Empty if the backup session has ended.
    std::optional<std::string> error;
  };

  virtual ~CoordinatorRuntime() = default;

  // Applies `request` before any other; the runtime is not ready until then. Call it directly after
  // construction. May throw StoreError.
  virtual void seed_catalog(std::unique_ptr<CatalogRequest> request) = 0;
  void set_frame_sender(FrameSender sender) { frame_sender_ = std::move(sender); }

  enum class Admission : std::uint8_t {
    kAccepted,
    kDeferred,  // The agent may change to this store, but only once Hello::may_change_store is set.
    kRejected,
    kRejectedAgain,  // Already logged.
  };
  // Compares the agent's store with this one. Pass `hello` to handle_frame() only after kAccepted.
  Admission admit_agent(const Hello& hello);
  [[nodiscard]] std::vector<AgentStatus> list_rejected_agents() const;
  [[nodiscard]] virtual const StoreIdentity& get_identity() const { return identity_; }
  // Allows agents that are now disconnected from their own stores to change to this one. `done`
  // runs on the loop, with the store's error if any. Requires !is_stopping() and
  // !is_adoption_in_flight().
  void adopt_agents(std::move_only_function<void(const std::optional<std::string>&)> done);
  [[nodiscard]] bool is_adoption_in_flight() const { return adoption_in_flight_; }

  void handle_frame(LinkId link, const AgentFrame& frame);
  void handle_disconnect(LinkId link);

  [[nodiscard]] bool has_capacity() const {
    return queued_requests_.size() < kMaxQueuedCatalogRequests;
  }
  void submit_request(std::unique_ptr<CatalogRequest> request);

  // Calls BackupManager::read_chunk() off the loop. `done` runs on the loop. Requires
  // !is_stopping().
  void read_backup(std::optional<BackupManager::Cursor> cursor,
                   std::move_only_function<void(const BackupResult&)> done);
  [[nodiscard]] std::size_t get_backup_read_count() const { return backup_read_count_; }

  // Do not retain the reference: a cluster member creates a core for each member session.
  [[nodiscard]] const Coordinator& get_core() const { return *core_; }
  [[nodiscard]] std::vector<AgentStatus> list_agents() const {
    return core_->get_agents(get_store_time());
  }
  Usage get_usage(const BudgetState& budget, std::string_view key,
                  std::optional<std::string_view> tier);
  std::vector<Usage> get_top_keys(const BudgetState& budget);
  [[nodiscard]] const StoreCounters& get_store_counters() const { return store_counters_; }
  [[nodiscard]] bool is_stopping() const { return stopping_; }
  // Empty if the runtime is ready. Served without authentication, so it contains no address.
  [[nodiscard]] virtual std::string_view get_not_ready_reason() const = 0;
  // The TLS context of the store's client, or null.
  [[nodiscard]] virtual std::shared_ptr<net::TlsContext> get_store_tls() const { return nullptr; }

  struct Membership {
    const ClusterState& cluster_state;  // As last received.
    MemberSessionId session_id;
    bool connected;  // If false, `cluster_state` may be stale and no shard is served here.
  };
  // Empty for a standalone coordinator.
  [[nodiscard]] virtual std::optional<Membership> get_membership() const { return std::nullopt; }

  // Recalls the leases, and then runs `done`.
  virtual void drain_leases(net::Task done) = 0;
  // Completes the queued requests, makes the final commits and stops the loop. If the store fails,
  // Loop::run() throws StoreError.
  virtual void finish_shutdown() = 0;

 protected:
  // Shared with worker jobs, which may outlive a member session.
  struct StoreContext {
    std::shared_ptr<Store> store;
    BackupManager backup_manager{*store};
  };
  struct QueuedRequest {
    std::unique_ptr<CatalogRequest> request;
    Time queued_at;  // On the clock of allot::now().
  };

  explicit CoordinatorRuntime(net::Loop& loop);

  // Creates the core from the snapshot of `store`. Returns the snapshot's catalog log index.
  CatalogLogIndex create_core(std::shared_ptr<Store> store, Role role);
  // The two halves of an iteration. The second returns the deadline of the next tick.
  virtual void run_before_flush() = 0;
  virtual Time run_after_flush() = 0;
  // Runs on the loop after each commit. `has_update`: the batch held the proposed catalog update.
  virtual void handle_commit_result(bool has_update, const std::optional<std::string>& error) = 0;
  virtual net::Worker& get_backup_thread() = 0;

  [[nodiscard]] Time get_store_time() const;
  // Must precede each call that may leave the core with work. Returns the store's time.
  Time schedule_iteration();
  void flush_frames() { core_->flush_frames(frame_sender_); }
  // Plans queued requests until one has operations, and moves that one to `proposed_request_`.
  std::optional<std::vector<CatalogOperation>> plan_next_request();
  void commit_next_batch();
  static std::optional<std::string> capture_error(std::function_ref<void()> action);

  net::Loop& loop_;
  std::shared_ptr<StoreContext> store_context_;
  std::unique_ptr<Coordinator> core_;
  std::deque<QueuedRequest> queued_requests_;
  std::optional<QueuedRequest> proposed_request_;
  bool commit_in_flight_ = false;
  bool stopping_ = false;
  bool stopped_ = false;
  net::Worker store_thread_;  // Its jobs may use no member but `loop_`.

 private:
  [[nodiscard]] ClockReading read_clocks() const;
  void run_iteration();
  void record_commit_result(const std::optional<std::string>& error, Duration latency);
  void log_dropped_spending();

  Role role_ = Role::kStandalone;
  Duration clock_offset_{};
  StoreIdentity identity_;
  RejectedAgentTable rejected_agents_;
  bool adoption_in_flight_ = false;
  FrameSender frame_sender_;
  net::Timer timer_;
  StoreCounters store_counters_;
  std::size_t backup_read_count_ = 0;
  bool iteration_scheduled_ = false;
  std::optional<Time> dropped_logged_at_;
};

}  // namespace allot::coordinator
