#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "common/process/clock.h"
#include "common/process/log.h"
#include "coordinator/store/etcd/etcd_client.h"

namespace allot::coordinator::etcd {

// A thread that runs `step`, waiting `interval` after each call, until the task is destroyed. That
// permanently cancels `client`, which only `step` may use. It logs at most one std::runtime_error
// of `step` a minute, and continues.
class PeriodicTask {
 public:
  PeriodicTask(EtcdClient& client, Duration interval, std::function<void()> step)
      : client_(client), interval_(interval), step_(std::move(step)) {}

  // Ends the current interval early. Thread-safe.
  void trigger_step() {
    const std::lock_guard lock(mutex_);
    triggered_ = true;
    condition_.notify_one();
  }

 private:
  void run_steps(const std::stop_token& stop) {
    const std::stop_callback cancel_on_stop(stop, [this] { client_.cancel_requests(); });
    do {
      try {
        client_.get_endpoints().with_store_errors("use", std::ref(step_));
      } catch (const StoreError& error) {
        if (!stop.stop_requested() && now() >= next_warning_at_) {
          next_warning_at_ = now() + std::chrono::minutes(1);
          get_logger().warn("{}", error.what());
        }
      }
      std::unique_lock lock(mutex_);
      condition_.wait_for(lock, stop, interval_, [this] { return triggered_; });
      triggered_ = false;
    } while (!stop.stop_requested());
  }

  EtcdClient& client_;
  Duration interval_;
  std::function<void()> step_;
  Time next_warning_at_;
  std::mutex mutex_;
  std::condition_variable_any condition_;
  bool triggered_ = false;
  // Last, so that it starts after the other members are constructed and joins before they are
  // destroyed.
  std::jthread thread_{[this](const std::stop_token& stop) { run_steps(stop); }};
};

}  // namespace allot::coordinator::etcd
