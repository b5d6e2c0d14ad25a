#pragma once

#include <thread>

#include "common/net/loop.h"

namespace allot::net {

// A thread for jobs that are too slow for a loop. A job returns its result with Loop::post.
class Worker {
 public:
  Worker();
  // Finishes the jobs posted so far.
  ~Worker();

  // Thread-safe. Jobs run in order. One that throws is logged, and the rest still run.
  // The queue is unbounded.
  void post(Task job) { loop_.post(std::move(job)); }

 private:
  void run();

  Loop loop_;
  std::thread thread_;
};

}  // namespace allot::net
