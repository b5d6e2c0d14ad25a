#include "tests/sim/simulation/sim_coordinator.h"

namespace allot::sim {
namespace {

using coordinator::CatalogOperation;

class FixedCatalogRequest final : public coordinator::CatalogRequest {
 public:
  FixedCatalogRequest(std::vector<CatalogOperation> operations, std::function<void(bool)> done)
      : operations_(std::move(operations)), done_(std::move(done)) {}

  std::vector<CatalogOperation> plan_operations(const coordinator::Catalog& /*catalog*/) override {
    return operations_;
  }
  void handle_commit(const coordinator::Catalog& /*catalog*/) override { done_(true); }
  void handle_failure(const Failure& /*failure*/) override { done_(false); }

 private:
  std::vector<CatalogOperation> operations_;
  std::function<void(bool)> done_;
};

}  // namespace

SimCoordinator::SimCoordinator(EventQueue& events, Random& random,
                               const BugInjection& bug_injection, std::string url)
    : SimProcess(events, random), bug_injection_(bug_injection), url_(std::move(url)) {}

void SimCoordinator::start() {
  if (!std::exchange(started_, true)) run_now([this] { try_start(); });
}

// A process that cannot open its store exits, and its supervisor restarts it.
void SimCoordinator::try_start() {
  try {
    runtime_ = create_runtime(loop_);
    link_server_.emplace(loop_, *runtime_);
  } catch (const coordinator::StoreError&) {
    schedule_action(coordinator::kSessionRenewalInterval, [this] { try_start(); });
  }
}

void SimCoordinator::kill() {
  cancel_pending_events();
  link_server_.reset();
  runtime_.reset();
  started_ = false;
  pending_request_count_ = 0;
}

void SimCoordinator::stop() {
  run_action([this] {
    if (is_accepting()) runtime_->drain_leases([this] { runtime_->finish_shutdown(); });
  });
}

void SimCoordinator::submit_operations(std::vector<CatalogOperation> operations,
                                       std::function<void(bool)> done) {
  auto request = std::make_unique<FixedCatalogRequest>(
      std::move(operations), [this, callback = std::move(done)](bool committed) {
        --pending_request_count_;
        if (callback) callback(committed);
      });
  run_action([this, submitted = std::move(request)]() mutable {
    if (!is_accepting()) return;
    ++pending_request_count_;
    runtime_->submit_request(std::move(submitted));
  });
}

bool SimCoordinator::owns_bucket(std::string_view budget, std::string_view key) {
  if (!is_alive()) return false;
  // Between two sessions, a member keeps the core of the first.
  bool has_session = true;
  run_now([&] {
    if (const auto membership = runtime_->get_membership())
      has_session = membership->session_id != 0;
  });
  return has_session &&
         get_core().get_shards().contains(compute_shard(compute_shard_seed(budget), key));
}

coordinator::Usage SimCoordinator::get_usage(std::string_view budget, std::string_view key) {
  coordinator::Usage usage;
  run_now([&] {
    usage = runtime_->get_usage(*get_core().get_catalog().find(budget), key, std::nullopt);
  });
  return usage;
}

std::vector<coordinator::Usage> SimCoordinator::get_top_keys(std::string_view budget) {
  std::vector<coordinator::Usage> top_keys;
  run_now([&] { top_keys = runtime_->get_top_keys(*get_core().get_catalog().find(budget)); });
  return top_keys;
}

template <class Frame>
void SimCoordinator::intercept_frame(std::string& message,
                                     const std::function<void(Frame&)>& mutate) {
  events_.record_trace(std::string_view(message));
  if (!mutate) return;
  Frame frame;
  codec_.decode(message, frame);
  mutate(frame);
  message = codec_.encode(frame);
}

void SimCoordinator::connect_socket(const std::shared_ptr<SimSocket>& client,
                                    std::shared_ptr<Channel> downstream) {
  const auto server = std::make_shared<SimSocket>(*this, std::move(downstream));
  client->peer = server;
  server->peer = client;
  client->intercept_message = [this](std::string& message) {
    intercept_frame(message, bug_injection_.mutate_agent_frame);
  };
  server->intercept_message = [this](std::string& message) {
    intercept_frame(message, bug_injection_.mutate_coordinator_frame);
  };
  // The kernel completes or refuses the TCP handshake, even while the process is paused.
  client->get_output().send([this, server] {
    if (!is_alive()) return server->detach();
    server->send_action([this, server](SimSocket& connected) {
      connected.send_action([this, server](SimSocket& /*server*/) { accept_socket(server); });
    });
  });
}

void SimCoordinator::accept_socket(const std::shared_ptr<SimSocket>& socket) {
  if (!is_accepting()) return socket->detach();
  socket->send_action(&SimSocket::handle_open);
  link_server_.value().accept_link(make_upgrade(socket), {});
}

}  // namespace allot::sim
