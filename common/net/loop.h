#pragma once

#include <functional>
#include <memory>

#include "common/base/units.h"

namespace allot::net {

using Task = std::move_only_function<void()>;

// A single-threaded event loop. It must outlive the objects that use it. They are used and
// destroyed on its thread, or while it is not running.
class Loop {
 public:
  Loop();
  ~Loop();

  // Runs on the calling thread until stop(). Propagates a task's exception.
  void run();
  // An alternative to run() and stop(): runs one task, or returns false after `timeout`.
  bool run_one(Duration timeout);
  // Thread-safe and irreversible. Pending tasks are destroyed with the loop.
  void stop();
  // Thread-safe. Tasks run in order, and never inside this call.
  void post(Task task);
  // Runs `task` on the loop each time the process receives `signal`.
  void on_signal(int signal, Task task);

  struct Impl;
  Impl& get_impl() { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

// Runs `task` at a deadline on the clock of allot::now(), never early. Cancelling, rescheduling or
// destroying the timer invalidates the previous deadline. The task may do any of those.
class Timer {
 public:
  Timer(Loop& loop, Task task);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  // Replaces the deadline; kNever cancels. An unchanged `deadline` is a no-op.
  void set_deadline(Time deadline);
  void cancel() { set_deadline(kNever); }
  // Returns kNever unless the task is pending.
  [[nodiscard]] Time get_deadline() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace allot::net
