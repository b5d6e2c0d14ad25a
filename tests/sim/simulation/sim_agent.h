#pragma once

#include "agent/runtime/runtime.h"
#include "tests/sim/simulation/sim_coordinator.h"

namespace allot::sim {

// An agent process: the product's Runtime, with a caller of its own in place of the frontends, and
// with its catalog and ledger saved in memory.
class SimAgent : public SimProcess {
 public:
  // The argument is null if the check was cancelled or the process died first.
  using DecisionCallback = std::function<void(const agent::Decision*)>;

  SimAgent(EventQueue& events, Random& random, const SimCoordinatorList& coordinators,
           std::string name);

  // With `keep_catalog`, it starts from its last catalog. It always restores its saved ledger.
  void start(bool keep_catalog = false);
  void kill();
  void stop();
  [[nodiscard]] bool is_accepting() const { return is_alive() && !stopping_ && !is_paused(); }
  [[nodiscard]] bool is_alive() const { return runtime_ != nullptr; }
  [[nodiscard]] std::uint64_t get_incarnation_count() const { return incarnation_count_; }
  // Resets its connections, discarding the messages in flight.
  void drop_connections();
  // Blocks its messages to and from `coordinator` until `end`.
  void block_traffic(const SimCoordinator& coordinator, Time end);

  // These require is_accepting(). check() returns the decision, or null if the check is pending;
  // the result of `make_callback` then receives it.
  const agent::Decision* check(const agent::Check& check,
                               std::function_ref<DecisionCallback()> make_callback);
  [[nodiscard]] agent::RequestId get_last_request_id() const { return last_request_id_; }
  void cancel_check(agent::RequestId request_id);
  agent::CheckError settle(agent::Ticket ticket, std::span<const agent::ActualCost> costs);
  agent::CheckError charge(const agent::CheckItem& item, std::string_view id = {});
  agent::Agent& get_core() { return *core_; }

  [[nodiscard]] WallTime get_wall_time() const override {
    return coordinators_.front()->get_wall_time();
  }
  std::shared_ptr<SimSocket> dial(const std::string& host) override;

  NetworkPath network_path;
  std::vector<std::function<void()>> on_shutdown;  // Run if this process stops cleanly.
  std::vector<std::function<void()>> on_save;      // Run at the next save of the ledger.

 private:
  void handle_decision(agent::RequestId request_id, const agent::Decision* decision);
  void begin_shutdown_if_drained();
  void handle_exit() override;
  void save_ledger();
  void schedule_ledger_save();

  const SimCoordinatorList& coordinators_;
  std::string name_;
  std::optional<agent::runtime::CatalogSnapshot> saved_catalog_;
  std::map<AdjustmentId, agent::LedgerRecord> saved_ledger_;
  std::map<const SimCoordinator*, Time> blocked_until_;
  std::vector<std::weak_ptr<SimSocket>> sockets_;
  std::map<agent::RequestId, DecisionCallback> pending_callbacks_;
  agent::RequestId last_request_id_ = 0;
  agent::Decision decision_;
  std::uint64_t incarnation_count_ = 0;
  bool stopping_ = false;
  bool shutting_down_ = false;
  agent::Agent* core_ = nullptr;
  // Last, because its sockets use the members above when they close.
  std::unique_ptr<agent::runtime::Runtime> runtime_;
};

}  // namespace allot::sim
