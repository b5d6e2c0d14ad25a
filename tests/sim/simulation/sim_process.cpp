#include "tests/sim/simulation/sim_process.h"

#include <absl/cleanup/cleanup.h>

#include <stdexcept>

namespace allot::sim {
namespace {

constexpr std::int64_t kMillion = 1'000'000;

thread_local SimProcess* current_process = nullptr;

// Makes `process` current until the result is destroyed.
auto enter_process(SimProcess& process) {
  return absl::Cleanup(
      [previous = std::exchange(current_process, &process)] { current_process = previous; });
}

}  // namespace

bool SimProcess::has_current() { return current_process != nullptr; }

SimProcess& SimProcess::get_current() {
  if (!has_current()) throw std::logic_error("no simulated process is running");
  return *current_process;
}

void SimProcess::run_now(std::function_ref<void()> action) {
  if (current_process == this) return action();
  const auto scope = enter_process(*this);
  action();
  run_posted_tasks();
  if (exit_requested_) handle_exit();
}

void SimProcess::run_posted_tasks() {
  while (!posted_tasks_.empty() && !exit_requested_) {
    EventQueue::Action task = std::move(posted_tasks_.front());
    posted_tasks_.pop_front();
    try {
      task();
    } catch (const std::runtime_error&) {
      // A coordinator whose final commit fails exits with an error.
      if (!exit_requested_) throw;
    }
  }
}

void SimProcess::run_action(EventQueue::Action action) {
  if (is_paused() || !backlog_.empty()) {
    backlog_.push_back(std::move(action));
  } else {
    run_now(action);
  }
}

void SimProcess::schedule_action(Duration delay, EventQueue::Action action) {
  events_.schedule_after(delay,
                         [this, generation = generation_, due = std::move(action)]() mutable {
                           if (generation == generation_) run_action(std::move(due));
                         });
}

void SimProcess::pause(Duration duration) {
  ++pause_count_;
  paused_until_ = std::max(paused_until_, events_.get_time() + duration);
  events_.schedule_at(paused_until_, [this] { resume(); });
}

void SimProcess::resume() {
  if (is_paused()) return;
  const std::uint64_t generation = generation_;
  for (EventQueue::Action& action : std::exchange(backlog_, {})) {
    if (generation == generation_) run_now(action);
  }
}

Time SimProcess::get_time() const {
  const Time time = events_.get_time() + (running_job_ ? running_job_->latency : Duration());
  return time + clock_offset_ + (time - EventQueue::kStartTime) * drift_ppm / kMillion;
}

Duration SimProcess::get_delay_until(Time deadline) const {
  const Time now = get_time();
  // The upper bound prevents overflow. A timer that fires early is scheduled again.
  const Duration delay = std::clamp<Time>(deadline, now, now + std::chrono::hours(24)) - now;
  return std::max(Duration(1), delay * kMillion / (kMillion + drift_ppm));
}

void SimProcess::post_task(EventQueue::Action task) {
  if (running_job_) {
    running_job_->posted_tasks.push_back(std::move(task));
  } else {
    posted_tasks_.push_back(std::move(task));
  }
}

void SimProcess::start_job(EventQueue::Action job, EventQueue::Action done) {
  events_.schedule_after(
      sample_store_delay(), [this, generation = generation_, run = std::move(job),
                             first_task = std::move(done)]() mutable {
        const auto scope = enter_process(*this);
        running_job_.emplace(RunningJob{}).posted_tasks.push_back(std::move(first_task));
        run();
        RunningJob result = *std::exchange(running_job_, std::nullopt);
        if (generation != generation_) return;
        schedule_action(result.latency, [this, tasks = std::move(result.posted_tasks)]() mutable {
          for (EventQueue::Action& task : tasks) post_task(std::move(task));
        });
      });
}

void SimProcess::add_job_latency(Duration latency) {
  if (running_job_) running_job_->latency += latency;
}

std::shared_ptr<SimSocket> SimProcess::dial(const std::string& host) {
  throw std::logic_error("this process has no network path to " + host);
}

void SimProcess::cancel_pending_events() {
  ++generation_;
  paused_until_ = {};
  exit_requested_ = false;
  backlog_.clear();
  posted_tasks_.clear();
}

}  // namespace allot::sim
