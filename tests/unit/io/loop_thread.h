#pragma once

#include <gmock/gmock.h>

#include <future>
#include <string>
#include <thread>

#include "common/net/loop.h"

namespace allot::test {

inline constexpr std::size_t kMaxBodyBytes = 1 << 20;

// Returns the message of the exception that `action` throws.
template <class Action>
std::string get_exception_message(Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

// A loop on its own thread.
class LoopThread {
 public:
  ~LoopThread() { stop(); }

  void stop() {
    loop.stop();
    if (thread_.joinable()) thread_.join();
  }

  // Runs `action` on the loop, and returns its result.
  template <class Action>
  auto run_on_loop(Action action) {
    std::packaged_task<decltype(action())()> task(std::move(action));
    // `task` stays on this thread so that its exception is freed here: the exception's reference
    // count is inside libstdc++, where ThreadSanitizer cannot see it.
    std::promise<void> ran;
    std::future<void> finished = ran.get_future();
    loop.post([&task, ran = std::move(ran)]() mutable {
      task();
      ran.set_value();
    });
    finished.get();
    return task.get_future().get();
  }

  // Polls `condition` on the loop until it returns true. Throws after 20,000 attempts.
  template <class Condition>
  void wait_until(Condition condition) {
    for (int attempt_count = 0; !run_on_loop(condition); ++attempt_count) {
      if (attempt_count == 20'000) throw std::runtime_error("wait_until timed out");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  net::Loop loop;

 private:
  std::thread thread_{[this] { loop.run(); }};
};

}  // namespace allot::test
