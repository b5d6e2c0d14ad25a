// The link-time seam. The simulator links these definitions instead of allot_net, so the product's
// drivers run unchanged on the current SimProcess. If a driver starts to use another part of
// allot_net, the simulator fails to link until that is defined here.

#include "common/net/websocket.h"
#include "common/net/worker.h"
#include "tests/sim/simulation/network.h"

namespace allot::sim {

// The linker's --wrap options redirect the product's calls to these symbols.
Time read_process_clock() asm("__wrap__ZN5allot3nowEv");
std::uint64_t generate_seeded_random() asm("__wrap__ZN5allot17get_secure_randomEv");
using SystemTime = std::chrono::system_clock::time_point;
SystemTime read_process_wall_clock() asm("__wrap__ZNSt6chrono3_V212system_clock3nowEv");
SystemTime read_real_wall_clock() asm("__real__ZNSt6chrono3_V212system_clock3nowEv");

Time read_process_clock() { return SimProcess::get_current().get_time(); }

std::uint64_t generate_seeded_random() {
  return SimProcess::get_current().get_random().next_bits();
}

// Logging and the test framework also read it, outside any simulated process.
SystemTime read_process_wall_clock() {
  if (!SimProcess::has_current()) return read_real_wall_clock();
  return SimProcess::get_current().get_wall_time();
}

}  // namespace allot::sim

namespace allot::net {

using sim::SimProcess;

// Only a Worker's loop has state. Any other stands for the loop of the current process.
struct Loop::Impl {
  void start_next_job() {
    job_in_flight = !jobs.empty();
    if (!job_in_flight) return;
    SimProcess::get_current().start_job(std::move(jobs.front()), [this] { start_next_job(); });
    jobs.pop_front();
  }

  bool is_worker = false;
  bool job_in_flight = false;
  std::deque<Task> jobs;
};

Loop::Loop() : impl_(std::make_unique<Impl>()) {}

Loop::~Loop() = default;

// NOLINTBEGIN(readability-convert-member-functions-to-static): the product declares them.
void Loop::run() { throw std::logic_error("a simulated loop is run by the EventQueue"); }

void Loop::stop() { SimProcess::get_current().request_exit(); }

void Loop::post(Task task) {
  if (!impl_->is_worker) return SimProcess::get_current().post_task(std::move(task));
  impl_->jobs.push_back(std::move(task));
  if (!impl_->job_in_flight) impl_->start_next_job();
}

Worker::Worker() { loop_.get_impl().is_worker = true; }

Worker::~Worker() = default;

struct Timer::State : std::enable_shared_from_this<State> {
  // Postponing a timer adds no event: the earlier event schedules the next.
  void schedule_event() {
    if (deadline >= event_time) return;
    event_time = deadline;
    SimProcess& process = SimProcess::get_current();
    process.schedule_action(process.get_delay_until(deadline),
                            [weak_state = weak_from_this(), time = deadline] {
                              const auto state = weak_state.lock();
                              if (state && state->event_time == time) state->handle_event();
                            });
  }

  void handle_event() {
    event_time = kNever;
    if (SimProcess::get_current().get_time() < deadline) return schedule_event();
    deadline = kNever;
    task();
  }

  Task task;
  Time deadline = kNever;
  Time event_time = kNever;
};

Timer::Timer(Loop& /*loop*/, Task task) : state_(std::make_shared<State>()) {
  state_->task = std::move(task);
}

Timer::~Timer() = default;

void Timer::set_deadline(Time deadline) {
  state_->deadline = deadline;
  state_->schedule_event();
}

Time Timer::get_deadline() const { return state_->deadline; }

class Transport {
 public:
  std::shared_ptr<sim::SimSocket> socket;
};

class WebSocket::Session : public Transport {};

// NOLINTBEGIN(performance-unnecessary-value-param): allot_net declares the signatures.
WebSocket::WebSocket(Upgrade upgrade, Callbacks callbacks)
    : session_(std::make_shared<Session>(Transport{std::move(upgrade.transport->socket)})) {
  session_->socket->callbacks = std::move(callbacks);
}

WebSocket::WebSocket(Loop& /*loop*/, WebSocketTarget target, Callbacks callbacks)
    : WebSocket(sim::make_upgrade(SimProcess::get_current().dial(target.url.address.host)),
                std::move(callbacks)) {}
// NOLINTEND(performance-unnecessary-value-param)

WebSocket::~WebSocket() { session_->socket->detach(); }

void WebSocket::send(std::string message) { session_->socket->send_message(std::move(message)); }

// Channels have unlimited bandwidth.
std::size_t WebSocket::get_queued_bytes() const { return 0; }

void WebSocket::close() { session_->socket->close_gracefully(); }

// A simulated URL is only a coordinator's name, and never uses TLS.
Url Url::parse(std::string_view text) { return {.address = {.host = std::string(text)}}; }

std::vector<Url> Url::parse_list(std::string_view comma_separated) {
  return {parse(comma_separated)};
}

std::string Url::to_string() const { return address.host; }

std::shared_ptr<TlsContext> TlsContext::make_client(const std::string& /*ca_file*/,
                                                    const std::string& /*cert_file*/,
                                                    const std::string& /*key_file*/) {
  return nullptr;
}

void TlsContext::reload() {}
// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace allot::net

allot::net::Upgrade allot::sim::make_upgrade(std::shared_ptr<SimSocket> socket) {
  return {.transport = std::make_shared<net::Transport>(std::move(socket))};
}
