#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "tests/sim/simulation/event_queue.h"

namespace allot::sim {

class SimSocket;

// A process that can be paused or killed. Product code runs only inside run_now() or start_job(),
// where platform.cpp routes its clocks, loop, timers and sockets to the current process.
class SimProcess {
 public:
  SimProcess(EventQueue& events, Random& random) : events_(events), random_(random) {}
  virtual ~SimProcess() = default;

  static bool has_current();
  static SimProcess& get_current();

  // Runs `action` on the process's loop, followed by all the tasks that it posts.
  void run_now(std::function_ref<void()> action);
  // The same, but deferred while the process is paused. Discarded if it is killed first.
  void run_action(EventQueue::Action action);
  // The same, after `delay`.
  void schedule_action(Duration delay, EventQueue::Action action);
  void pause(Duration duration);
  [[nodiscard]] bool is_paused() const { return events_.get_time() < paused_until_; }
  [[nodiscard]] std::uint64_t get_pause_count() const { return pause_count_; }
  // Incremented each time the process is killed or exits.
  [[nodiscard]] std::uint64_t get_generation() const { return generation_; }

  // The remaining methods implement the platform.
  [[nodiscard]] Time get_time() const;
  [[nodiscard]] virtual WallTime get_wall_time() const = 0;
  [[nodiscard]] Random& get_random() const { return random_; }
  // The time on the reference clock until `deadline` on the process's clock. At least 1 us.
  [[nodiscard]] Duration get_delay_until(Time deadline) const;
  void post_task(EventQueue::Action task);
  void request_exit() { exit_requested_ = true; }
  // Runs a worker's `job` in one step, when its request would reach the store: even if the process
  // is paused or killed meanwhile. Then, after the latency that the job adds, `done` and the tasks
  // that it posted run on the loop.
  void start_job(EventQueue::Action job, EventQueue::Action done);
  // Makes the current job block for `latency`. No effect on the loop.
  void add_job_latency(Duration latency);
  // Returns the client's end of a new connection to `host`.
  virtual std::shared_ptr<SimSocket> dial(const std::string& host);

  // The clock's rate error. Set it before the process starts.
  std::int64_t drift_ppm = 0;

 protected:
  // Discards all that the process has scheduled.
  void cancel_pending_events();
  // Called after its loop has stopped.
  virtual void handle_exit() = 0;
  virtual Duration sample_store_delay() { return {}; }

  EventQueue& events_;
  Random& random_;
  Duration clock_offset_{};

 private:
  struct RunningJob {
    Duration latency{};
    std::vector<EventQueue::Action> posted_tasks;
  };

  void run_posted_tasks();
  void resume();

  std::uint64_t generation_ = 0;
  std::uint64_t pause_count_ = 0;
  Time paused_until_;
  bool exit_requested_ = false;
  std::vector<EventQueue::Action> backlog_;
  std::deque<EventQueue::Action> posted_tasks_;
  std::optional<RunningJob> running_job_;
};

}  // namespace allot::sim
