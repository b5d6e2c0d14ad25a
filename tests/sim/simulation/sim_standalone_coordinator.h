#pragma once

#include "tests/sim/simulation/fake_store.h"
#include "tests/sim/simulation/sim_coordinator.h"

namespace allot::sim {

// Runs StandaloneRuntime. Its commits fail until `store_fails_until`.
class SimStandaloneCoordinator final : public SimCoordinator {
 public:
  using SimCoordinator::SimCoordinator;

  void reboot() override;

 private:
  class OpenStore;

  std::unique_ptr<coordinator::CoordinatorRuntime> create_runtime(net::Loop& loop) override;

  FakeStore store_;
  // The store's clock minus the reference clock. Reboots make it negative.
  Duration store_clock_offset_{};
};

}  // namespace allot::sim
