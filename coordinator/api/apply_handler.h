#pragma once

#include <list>

#include "coordinator/api/cluster_usage_scan.h"

namespace allot::coordinator::api {

inline constexpr std::string_view kApplyPath = "/v1/apply";
// Just under a power of two, to which a connection's buffer grows.
inline constexpr std::size_t kMaxApplyBytes = std::size_t{63} << 20;
// The maximum number of files being parsed or queued. Further requests get a 503.
inline constexpr std::size_t kMaxApplyJobs = 4;

// Serves /v1/apply, which applies a budgets file atomically. Runs on the loop, and parses files on
// a worker thread.
class ApplyHandler {
 public:
  ApplyHandler(net::Loop& loop, CoordinatorRuntime& runtime) : loop_(loop), runtime_(runtime) {}
  // Clients without `is_admin` share one permit, so that they cannot starve an admin.
  void handle_request(RequestContext& context, bool is_admin);

 private:
  struct Job;
  class FileCatalogRequest;

  void submit_job(std::unique_ptr<Job> job);
  void start_scan(std::unique_ptr<Job> job);

  net::Loop& loop_;
  CoordinatorRuntime& runtime_;
  // Each job holds a copy, so use_count() bounds the jobs in flight.
  std::shared_ptr<void> permit_ = std::make_shared<char>();
  std::weak_ptr<void> read_only_permit_;
  std::shared_ptr<net::Worker> worker_ = std::make_shared<net::Worker>();
  std::list<ClusterUsageScan> scans_;
};

}  // namespace allot::coordinator::api
