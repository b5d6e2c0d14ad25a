#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <condition_variable>
#include <mutex>

#include "agent/core/check/check_processor.h"
#include "agent/frontend/library/requests.h"
#include "agent/runtime/runtime.h"
#include "common/process/log.h"

namespace allot::agent::library {

// The callbacks of the suspended checks of application threads. Thread-safe.
class PendingCallbackTable {
 public:
  // Callbacks run on loop `loop_index`. Must be constructed before the runtime's loops run.
  PendingCallbackTable(runtime::Runtime& runtime, std::size_t loop_index)
      : runtime_(runtime),
        mailbox_id_(runtime.open_mailbox(
            loop_index, std::bind_front(&PendingCallbackTable::complete_check, this))) {}

  // Returns true with `decision`, or suspends the check and stores the result of make_callback().
  // `mutex_` is held while suspending, because the loop may deliver before the runtime returns.
  bool check_or_suspend(const Check& check, Time now, Decision& decision,
                        std::function_ref<Limiter::Callback()> make_callback) {
    if (runtime_.try_check_exclusive(check, now, decision)) return true;
    const std::scoped_lock lock(mutex_);
    // The core's own limit does not count decided checks that are queued behind slow callbacks.
    if (closed_ || callbacks_.size() >= kMaxPendingChecks) {
      decision = {.error = closed_ ? CheckError::kNotReady : CheckError::kOverloaded};
      return true;
    }
    const RequestId request_id =
        mailbox_id_ | (request_count_++ % (RequestId{1} << runtime::kFrontendIdBits));
    if (runtime_.check_or_suspend(check, request_id, now, decision)) return true;
    callbacks_.emplace(request_id, make_callback());
    ++incomplete_count_;
    return false;
  }

  // Stops suspending checks, and waits until every stored callback has returned.
  void close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    all_completed_.wait(lock, [this] { return incomplete_count_ == 0; });
  }

  // Stops suspending checks, and fails the pending ones as unavailable. The loops must have
  // stopped.
  void fail_pending_checks() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    std::vector<RequestId> request_ids;
    for (const auto& [request_id, callback] : callbacks_) request_ids.push_back(request_id);
    lock.unlock();
    for (const RequestId id : request_ids) complete_check(id, {.error = CheckError::kNotReady});
  }

 private:
  void complete_check(RequestId request_id, const Decision& decision) {
    const Limiter::Callback callback = take_callback(request_id);
    if (!callback) return;
    try {
      CheckResult result;
      write_result(decision, runtime_.get_signer(), result);
      callback(result);
    } catch (...) {
      get_logger().error("a check's callback threw an exception, which is dropped");
    }
    const std::scoped_lock lock(mutex_);
    if (--incomplete_count_ == 0) all_completed_.notify_all();
  }

  Limiter::Callback take_callback(RequestId request_id) {
    const std::scoped_lock lock(mutex_);
    const auto found = callbacks_.find(request_id);
    if (found == callbacks_.end()) return nullptr;
    Limiter::Callback callback = std::move(found->second);
    callbacks_.erase(found);
    return callback;
  }

  runtime::Runtime& runtime_;
  RequestId mailbox_id_;

  std::mutex mutex_;  // Locked before the runtime's lock. Guards the fields below.
  std::condition_variable all_completed_;
  boost::unordered_flat_map<RequestId, Limiter::Callback> callbacks_;
  std::uint64_t request_count_ = 0;
  std::size_t incomplete_count_ = 0;  // Callbacks that are stored or running.
  bool closed_ = false;
};

}  // namespace allot::agent::library
