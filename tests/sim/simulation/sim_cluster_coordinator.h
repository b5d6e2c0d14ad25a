#pragma once

#include "tests/sim/simulation/fake_cluster_store.h"
#include "tests/sim/simulation/sim_coordinator.h"

namespace allot::sim {

// Runs ClusterRuntime. Until `store_fails_until`, it cannot reach the cluster's store.
class SimClusterCoordinator final : public SimCoordinator {
 public:
  SimClusterCoordinator(EventQueue& events, Random& random, const BugInjection& bug_injection,
                        std::string url, FakeClusterStore& store)
      : SimCoordinator(events, random, bug_injection, std::move(url)), store_(store) {}

 private:
  class Watch;
  class StoreSession;

  std::unique_ptr<coordinator::CoordinatorRuntime> create_runtime(net::Loop& loop) override;
  [[nodiscard]] bool is_store_reachable() const {
    return store_.is_available() && events_.get_time() >= store_fails_until;
  }
  // Adds the latency of one response, or of a timeout. Returns whether the store responded.
  bool wait_for_store();

  FakeClusterStore& store_;
};

}  // namespace allot::sim
