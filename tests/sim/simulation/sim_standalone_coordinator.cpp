#include "tests/sim/simulation/sim_standalone_coordinator.h"

#include "coordinator/runtime/standalone_runtime.h"

namespace allot::sim {

// One process's use of the FakeStore.
class SimStandaloneCoordinator::OpenStore final : public coordinator::Store {
 public:
  explicit OpenStore(SimStandaloneCoordinator& process)
      : process_(process), generation_(process.get_generation()) {}

  coordinator::Snapshot take_snapshot() override {
    coordinator::Snapshot snapshot = process_.store_.open();
    if (process_.bug_injection_.store_drops_agents) snapshot.agents.clear();
    return snapshot;
  }

  void read_buckets(BucketVisitor visit) override {
    if (process_.bug_injection_.store_drops_buckets) process_.store_.buckets.clear();
    for (auto& [bucket, record] : process_.store_.buckets) {
      if (process_.bug_injection_.store_drops_receipts) record.receipts.clear();
      visit(bucket, record);
    }
  }

  void commit(const coordinator::WriteBatch& batch) override {
    // A killed process's commit may complete, but never after the store has been reopened.
    const bool is_lost = generation_ != process_.get_generation() &&
                         (process_.is_alive() || process_.random_.next_bool(0.5));
    if (is_lost || process_.events_.get_time() < process_.store_fails_until)
      throw coordinator::StoreError("the simulated commit failed");
    process_.events_.record_trace(batch);
    process_.store_.apply_batch(batch);
    ++process_.commit_count;
  }

  [[nodiscard]] Duration get_clock_offset() const override { return process_.store_clock_offset_; }

  coordinator::WriteBatch read_page(Position& /*position*/) override {
    throw std::logic_error("backups are not simulated");
  }
  void write_identity(const coordinator::StoreIdentity& /*identity*/) override {
    throw std::logic_error("adoption is not simulated");
  }

 private:
  SimStandaloneCoordinator& process_;
  std::uint64_t generation_;
};

std::unique_ptr<coordinator::CoordinatorRuntime> SimStandaloneCoordinator::create_runtime(
    net::Loop& loop) {
  return std::make_unique<coordinator::StandaloneRuntime>(loop, std::make_unique<OpenStore>(*this));
}

// The store's clock resumes from its last commit.
void SimStandaloneCoordinator::reboot() {
  if (is_alive()) return;
  store_clock_offset_ =
      std::max(store_.clock, EventQueue::kStartTime + store_clock_offset_) - events_.get_time();
  start();
}

}  // namespace allot::sim
