#pragma once

#include "common/net/worker.h"
#include "coordinator/cluster/member.h"
#include "coordinator/store/cluster_store.h"

namespace allot::coordinator {

// Runs the store jobs, session renewals and watch of one Member on worker threads, and delivers
// their results on the loop. Used on that loop.
class MemberDriver {
 public:
  struct Workers {
    net::Worker& writer;
    net::Worker& reader;
    net::Worker& renewer;
  };

  // `schedule_iteration` is called before each call on the member, and returns the store's time.
  MemberDriver(net::Loop& loop, Workers workers, std::shared_ptr<ClusterStore> store,
               Coordinator& core, CatalogLogIndex log_index,
               std::function<Time()> schedule_iteration);

  Member& get_member() { return member_; }
  [[nodiscard]] const Member& get_member() const { return member_; }
  [[nodiscard]] const std::shared_ptr<ClusterStore>& get_store() const { return store_; }
  // Starts the member's next job, if it has one.
  void start_next_job(Time now);
  [[nodiscard]] bool is_session_expired() const { return session_expired_; }
  // The start of the last successful renewal, on the clock of allot::now().
  [[nodiscard]] Time get_last_renewal_time() const { return last_renewal_time_; }
  // Why the last renewal failed, or empty.
  [[nodiscard]] const std::string& get_renewal_error() const { return renewal_error_; }

 private:
  // Returns a thread-safe function that posts a task to the loop. The task is dropped if this
  // driver is destroyed first.
  auto make_loop_poster();
  void renew_session();
  void handle_renewal_result(Time started_at, std::optional<bool> is_live, std::string error);

  net::Loop& loop_;
  Workers workers_;
  std::shared_ptr<ClusterStore> store_;
  std::function<Time()> schedule_iteration_;
  Member member_;
  net::Timer renewal_timer_;
  Time last_renewal_time_;
  bool session_expired_ = false;
  std::string renewal_error_;
  std::shared_ptr<void> lifetime_token_ = std::make_shared<char>();
};

}  // namespace allot::coordinator
