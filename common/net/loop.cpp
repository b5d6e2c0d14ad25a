#include "common/net/loop.h"

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "common/net/loop_impl.h"
#include "common/process/clock.h"

namespace allot::net {
namespace {

using Signals = asio::basic_signal_set<Executor>;
using Clock = std::chrono::steady_clock;

void wait_for_signal(std::unique_ptr<Signals> signals, Task task) {
  Signals& set = *signals;
  set.async_wait(
      [signals = std::move(signals), task = std::move(task)](ErrorCode error, int) mutable {
        if (error) return;
        task();
        wait_for_signal(std::move(signals), std::move(task));
      });
}

}  // namespace

Loop::Loop() : impl_(std::make_unique<Impl>()) {}

// Destroys pending tasks before `impl_`, because their destructors may call post().
Loop::~Loop() { impl_->context.shutdown(); }

void Loop::run() {
  const auto work_guard = asio::make_work_guard(get_loop_executor(*this));
  impl_->context.run();
}

bool Loop::run_one(Duration timeout) {
  impl_->context.restart();  // It stops whenever it runs out of work.
  const auto work_guard = asio::make_work_guard(get_loop_executor(*this));
  return (timeout > Duration() ? impl_->context.run_one_for(timeout) : impl_->context.poll_one()) >
         0;
}

void Loop::stop() { impl_->context.stop(); }

void Loop::post(Task task) { asio::post(get_loop_executor(*this), std::move(task)); }

void Loop::on_signal(int signal, Task task) {
  wait_for_signal(std::make_unique<Signals>(get_loop_executor(*this), signal), std::move(task));
}

struct Timer::State {
  State(Loop& loop, Task timer_task)
      : timer(get_loop_executor(loop)), task(std::move(timer_task)) {}

  asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor> timer;
  Task task;
  Time deadline = kNever;
};

Timer::Timer(Loop& loop, Task task) : state_(std::make_shared<State>(loop, std::move(task))) {}

Timer::~Timer() { state_->deadline = kNever; }

void Timer::set_deadline(Time deadline) {
  if (std::exchange(state_->deadline, deadline) == deadline) return;
  if (deadline == kNever) {
    state_->timer.cancel();
    return;
  }
  // Clamped, so that it does not overflow Asio's nanosecond count.
  const Time start = now();
  state_->timer.expires_after(std::clamp<Time>(deadline, start, start + std::chrono::years(100)) -
                              start);
  state_->timer.async_wait([weak = std::weak_ptr(state_), deadline](ErrorCode error) {
    const auto state = weak.lock();
    // Asio cannot cancel a wait that has already completed, so the deadline is checked again.
    if (error || !state || state->deadline != deadline) return;
    state->deadline = kNever;
    state->task();
  });
}

Time Timer::get_deadline() const { return state_->deadline; }

}  // namespace allot::net
