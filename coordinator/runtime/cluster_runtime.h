#pragma once

#include "coordinator/runtime/coordinator_runtime.h"
#include "coordinator/runtime/member_driver.h"

namespace allot::coordinator {

// Applies twice to a catalog request: to its time in the queue, and to its replication.
inline constexpr Duration kCatalogRequestTimeout = std::chrono::seconds(10);
// How long a stopping member tries to hand over its shards.
inline constexpr Duration kClusterLeaveTimeout = std::chrono::seconds(20);

// The runtime of a cluster member. When its member session ends, it begins another with a new core.
class ClusterRuntime final : public CoordinatorRuntime {
 public:
  // Opens a member session. Takes the binding of the catalog in memory, or none for the first
  // session.
  using StoreFactory =
      std::function<std::unique_ptr<ClusterStore>(const std::optional<StoreBinding>&)>;

  // Throws StoreError if the first session cannot begin.
  ClusterRuntime(net::Loop& loop, StoreFactory store_factory);

  void seed_catalog(std::unique_ptr<CatalogRequest> request) override;
  [[nodiscard]] std::string_view get_not_ready_reason() const override;
  [[nodiscard]] const StoreIdentity& get_identity() const override;
  [[nodiscard]] std::optional<Membership> get_membership() const override;
  [[nodiscard]] std::shared_ptr<net::TlsContext> get_store_tls() const override {
    return driver_ ? driver_->get_store()->get_tls_context() : nullptr;
  }
  void drain_leases(net::Task done) override;
  void finish_shutdown() override;

 private:
  void run_before_flush() override;
  Time run_after_flush() override;
  void handle_commit_result(bool /*has_update*/,
                            const std::optional<std::string>& /*error*/) override {}
  net::Worker& get_backup_thread() override { return reader_thread_; }

  void begin_session(std::shared_ptr<ClusterStore> store);
  void end_session(const std::string& reason);
  void rejoin_cluster();
  [[nodiscard]] bool is_connected() const {
    return driver_ && driver_->get_member().is_connected(get_store_time());
  }

  void complete_request(const WriteResult& result);
  void fail_requests(Time max_queued_at, const std::string& reason);
  void expire_requests();
  void log_state_changes();

  StoreFactory store_factory_;
  std::optional<MemberDriver> driver_;
  ClusterState last_cluster_state_;  // Of the previous session.
  Time last_renewal_time_;           // Of the previous session.
  std::string last_error_;           // Why no session has begun since.
  net::Timer rejoin_timer_;
  const CatalogRequest* seed_request_ = nullptr;
  net::Task drain_callback_;
  Time leave_deadline_ = kNever;
  Time proposed_at_;
  Time duplicate_url_since_ = kNever;
  bool logged_duplicate_url_ = false;
  int logged_shard_count_ = 0;
  bool was_connected_ = false;
  net::Worker reader_thread_;
  net::Worker renewer_thread_;
};

}  // namespace allot::coordinator
