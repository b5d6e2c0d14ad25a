#include "agent/runtime/event_loop_group.h"

#include <absl/cleanup/cleanup.h>

#include <thread>

namespace allot::agent::runtime {

EventLoopGroup::EventLoopGroup(std::size_t count) : loop_storage_(count) {
  for (net::Loop& loop : loop_storage_) loops_.push_back(&loop);
}

void EventLoopGroup::run() {
  {
    std::vector<std::jthread> threads;
    const absl::Cleanup stop_before_joining = [this] { stop(); };
    for (std::size_t index = 1; index < loops_.size(); ++index) {
      threads.emplace_back([this, index] { run_loop(*loops_[index]); });
    }
    run_loop(get_first_loop());
  }
  if (first_exception_) std::rethrow_exception(first_exception_);
}

void EventLoopGroup::stop() {
  for (net::Loop* loop : loops_) loop->stop();
}

void EventLoopGroup::run_loop(net::Loop& loop) {
  try {
    loop.run();
  } catch (...) {
    std::call_once(exception_once_, [this] { first_exception_ = std::current_exception(); });
    stop();
  }
}

}  // namespace allot::agent::runtime
