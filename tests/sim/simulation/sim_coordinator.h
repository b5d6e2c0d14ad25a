#pragma once

#include "coordinator/runtime/link_server.h"
#include "tests/sim/simulation/network.h"

namespace allot::sim {

// A coordinator process: the product's CoordinatorRuntime and LinkServer, on a fake store and
// without the HTTP API.
class SimCoordinator : public SimProcess {
 public:
  SimCoordinator(EventQueue& events, Random& random, const BugInjection& bug_injection,
                 std::string url);

  void start();
  // Starts on a rebooted machine, which cannot tell how long it was down.
  virtual void reboot() { start(); }
  // A write in flight may still reach the store.
  void kill();
  void stop();
  [[nodiscard]] bool is_accepting() const { return is_alive() && !runtime_->is_stopping(); }
  [[nodiscard]] bool is_alive() const { return runtime_ != nullptr; }
  [[nodiscard]] const std::string& get_url() const { return url_; }

  // `done` receives whether the update is known to be committed, unless the process dies first.
  void submit_operations(std::vector<coordinator::CatalogOperation> operations,
                         std::function<void(bool)> done = {});
  [[nodiscard]] bool has_pending_operations() const {
    return pending_request_count_ > 0 || is_paused();
  }
  [[nodiscard]] const coordinator::Coordinator& get_core() const { return runtime_->get_core(); }
  [[nodiscard]] bool owns_bucket(std::string_view budget, std::string_view key);
  coordinator::Usage get_usage(std::string_view budget, std::string_view key = {});
  std::vector<coordinator::Usage> get_top_keys(std::string_view budget);
  [[nodiscard]] WallTime get_wall_time() const override {
    return WallTime(events_.get_time().time_since_epoch() + wall_offset);
  }

  // Starts the TCP and WebSocket handshakes of `client`, which take two round trips.
  void connect_socket(const std::shared_ptr<SimSocket>& client,
                      std::shared_ptr<Channel> downstream);

  Duration store_delay = std::chrono::microseconds(400);
  Time store_fails_until;
  Duration wall_offset = std::chrono::days(20'000);
  std::uint64_t commit_count = 0;

 protected:
  // Throws StoreError if the store cannot be opened.
  virtual std::unique_ptr<coordinator::CoordinatorRuntime> create_runtime(net::Loop& loop) = 0;
  Duration sample_store_delay() override {
    return random_.next_in_range(store_delay / 2, store_delay * 3 / 2);
  }

  const BugInjection& bug_injection_;

 private:
  void try_start();
  void handle_exit() override { kill(); }
  void accept_socket(const std::shared_ptr<SimSocket>& socket);
  template <class Frame>
  void intercept_frame(std::string& message, const std::function<void(Frame&)>& mutate);

  std::string url_;
  Codec codec_;
  bool started_ = false;
  std::size_t pending_request_count_ = 0;
  // Outlives each runtime, because a killed process's job in flight still posts to it.
  net::Loop loop_;
  std::unique_ptr<coordinator::CoordinatorRuntime> runtime_;
  std::optional<coordinator::LinkServer> link_server_;
};

using SimCoordinatorList = std::vector<std::unique_ptr<SimCoordinator>>;

}  // namespace allot::sim
