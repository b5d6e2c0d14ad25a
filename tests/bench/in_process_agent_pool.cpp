#include "tests/bench/in_process_agent_pool.h"

#include <charconv>
#include <deque>
#include <format>
#include <semaphore>
#include <thread>

#include "agent/runtime/link_client.h"
#include "common/process/clock.h"
#include "common/process/log.h"
#include "tests/bench/load_tools.h"

namespace allot::bench {
namespace {

using agent::kCatalogLink;
using agent::LinkId;

// More than 1, so that the coordinator handles the next frame while this process reads a reply.
constexpr int kMaxTurnsInFlight = 8;

// State shared by the agents. The main thread reads the counts only while it holds all of `turns`.
struct SharedBenchmarkState {
  explicit SharedBenchmarkState(const std::string& url) : options{{net::Url::parse(url)}} {}

  net::Loop loop;
  agent::link::Options options;
  agent::link::LinkCredentials credentials{options};
  std::counting_semaphore<> turns{kMaxTurnsInFlight};
  std::binary_semaphore joined{0};
  double check_count = 0;
  double allowed_count = 0;
};

class PooledAgent final : agent::DecisionListener, agent::link::LinkListener {
 public:
  PooledAgent(SharedBenchmarkState& shared, std::size_t index)
      : shared_(shared),
        index_(index),
        core_({.incarnation = index + 1, .name = "bench"}, *this, now()),
        link_(shared.loop, kCatalogLink, shared.options.coordinator_urls, shared.credentials,
              *this),
        timer_(shared.loop, [this] { tick(); }) {}

  void run_turn(const InProcessAgentPool::AgentCallback& turn) {
    const Time time = now();
    agent::Decision decision;
    ++turns_;
    turn(index_, [&](std::string_view budget, std::string_view key) {
      const agent::CheckItem item{budget, key};
      ++shared_.check_count;
      ++pending_count_;
      if (core_.check({{&item, 1}}, ++request_id_, time, decision))
        handle_decision(request_id_, decision);
    });
    flush();
  }

 private:
  void handle_decision(agent::RequestId /*caller*/, const agent::Decision& decision) override {
    --pending_count_;
    if (decision.error == agent::CheckError::kNone && decision.allowed && !decision.degraded) {
      ++shared_.allowed_count;
    }
  }

  void on_link_opened(LinkId link) override {
    core_.handle_connect(link, now());
    flush();
  }
  void on_link_closed(LinkId link) override {
    core_.handle_disconnect(link, now());
    flush();
  }
  void on_link_drained(LinkId /*link*/) override {}
  void on_frame_received(LinkId link, const CoordinatorFrame& frame) override {
    if (frame.catalog_deltas.empty()) {
      core_.handle_frame(link, frame, now());
    } else {
      core_.handle_frame(link, filter_catalog(frame), now());
    }
    if (core_.is_coordinator_up() && !std::exchange(joined_, true)) shared_.joined.release();
    flush();
  }

  void tick() {
    core_.tick(now());
    flush();
  }

  void flush() {
    core_.flush(kCatalogLink, now(),
                [this](const AgentFrame& frame) { link_.enqueue_frame(frame); });
    link_.send_queued_frames();
    timer_.set_deadline(std::min(timer_.get_deadline(), core_.get_deadline()));
    if (pending_count_ == 0) shared_.turns.release(std::exchange(turns_, 0));
    if (const std::string error(core_.get_link_error(kCatalogLink)); !error.empty())
      link_.disconnect(error);
  }

  [[nodiscard]] CoordinatorFrame filter_catalog(CoordinatorFrame frame) const {
    std::erase_if(frame.catalog_deltas, [this](const CatalogDelta& delta) {
      const std::string_view name = std::get<BudgetDelta>(delta).name;
      std::size_t budget = index_;
      std::from_chars(name.begin(), name.end(), budget);
      return budget % InProcessAgentPool::kBudgetStride !=
             index_ % InProcessAgentPool::kBudgetStride;
    });
    return frame;
  }

  SharedBenchmarkState& shared_;
  std::size_t index_;
  agent::Agent core_;
  agent::link::LinkClient link_;
  net::Timer timer_;
  bool joined_ = false;
  agent::RequestId request_id_ = 0;
  int pending_count_ = 0;
  int turns_ = 0;
};

}  // namespace

class InProcessAgentPool::Impl {
 public:
  explicit Impl(const std::string& url) : shared(url) {}
  ~Impl() { shared.loop.stop(); }

  SharedBenchmarkState shared;
  std::deque<PooledAgent> agents;  // Used on the loop.
  std::size_t next = 0;
  std::jthread thread{[this] { shared.loop.run(); }};
};

InProcessAgentPool::InProcessAgentPool(const std::string& coordinator_url, std::size_t agent_count)
    : impl_(std::make_unique<Impl>(coordinator_url)) {
  get_logger().set_level(spdlog::level::warn);
  for (std::size_t n = 0; n < agent_count; ++n) {
    impl_->shared.loop.post([&impl = *impl_, n] { impl.agents.emplace_back(impl.shared, n); });
    require_true(impl_->shared.joined.try_acquire_for(test::kTestTimeout),
                 "an agent could not join");
  }
}

InProcessAgentPool::~InProcessAgentPool() = default;

double InProcessAgentPool::run_round_robin(std::size_t turns, Duration interval,
                                           const AgentCallback& turn) {
  SharedBenchmarkState& shared = impl_->shared;
  auto due = std::chrono::steady_clock::now();
  for (std::size_t n = 0; n < turns; ++n) {
    std::this_thread::sleep_until(due += interval);
    shared.turns.acquire();
    shared.loop.post(
        [&impl = *impl_, &turn] { impl.agents[impl.next++ % impl.agents.size()].run_turn(turn); });
  }
  for (int n = 0; n < kMaxTurnsInFlight; ++n) shared.turns.acquire();
  const double check_count = std::exchange(shared.check_count, 0);
  const double allowed_count = std::exchange(shared.allowed_count, 0);
  shared.turns.release(kMaxTurnsInFlight);
  require_true(allowed_count == check_count,
               std::format("only {} of {} checks were allowed", allowed_count, check_count));
  return check_count;
}

}  // namespace allot::bench
