#pragma once

#include "coordinator/runtime/coordinator_runtime.h"

namespace allot::coordinator {

// How long a stopping coordinator waits for agents to release their leases.
inline constexpr Duration kLeaseDrainTimeout = std::chrono::milliseconds(500);

// The runtime of a coordinator that owns every shard and has exclusive use of its store.
class StandaloneRuntime final : public CoordinatorRuntime {
 public:
  // Loads the store. Throws StoreError.
  StandaloneRuntime(net::Loop& loop, std::unique_ptr<Store> store);

  void seed_catalog(std::unique_ptr<CatalogRequest> request) override;
  [[nodiscard]] std::string_view get_not_ready_reason() const override;
  void drain_leases(net::Task done) override;
  void finish_shutdown() override;

 private:
  void run_before_flush() override;
  Time run_after_flush() override;
  void handle_commit_result(bool has_update, const std::optional<std::string>& error) override;
  // Backup pages are read between commits.
  net::Worker& get_backup_thread() override { return store_thread_; }
  void log_serving_change();
  // Blocks the loop. The store thread must be idle.
  void commit_synchronously();
  void commit_final_state();

  bool update_committed_ = false;
  bool finishing_ = false;
  bool was_serving_ = true;
  net::Task drain_callback_;
  Time drain_deadline_ = kNever;
};

}  // namespace allot::coordinator
