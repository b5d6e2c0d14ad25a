#pragma once

#include <deque>
#include <exception>
#include <mutex>
#include <vector>

#include "common/net/loop.h"

namespace allot::agent::runtime {

// One event loop for each thread.
class EventLoopGroup {
 public:
  explicit EventLoopGroup(std::size_t count);

  [[nodiscard]] const std::vector<net::Loop*>& get_loops() const { return loops_; }
  [[nodiscard]] net::Loop& get_first_loop() const { return *loops_.front(); }

  // Runs the first loop on the calling thread and the others on new threads, until stop(). An
  // exception on any loop stops them all, and is rethrown here.
  void run();
  // Thread-safe.
  void stop();

 private:
  void run_loop(net::Loop& loop);

  std::deque<net::Loop> loop_storage_;
  std::vector<net::Loop*> loops_;
  std::once_flag exception_once_;
  std::exception_ptr first_exception_;
};

}  // namespace allot::agent::runtime
