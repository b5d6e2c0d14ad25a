#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "agent/core/bucket/lease_state.h"
#include "agent/core/check.h"

namespace allot::agent {

// A copy of a check that owns its strings. assign() reuses its memory.
class OwnedCheck {
 public:
  OwnedCheck() = default;
  OwnedCheck(OwnedCheck&&) = default;
  OwnedCheck& operator=(OwnedCheck&&) = default;

  void assign(const Check& check) {
    std::size_t bytes = 0;
    for (const CheckItem& item : check.items)
      bytes += item.budget.size() + item.key.size() + item.tier.size();
    text_.resize(bytes);
    items_.assign(check.items.begin(), check.items.end());
    char* next = text_.data();
    for (CheckItem& item : items_) {
      for (std::string_view* text : {&item.budget, &item.key, &item.tier}) {
        const char* copy = std::exchange(next, std::ranges::copy(*text, next).out);
        *text = {copy, text->size()};
      }
    }
    check_ = check;
    check_.items = items_;
  }

  [[nodiscard]] const Check& get() const { return check_; }

 private:
  Check check_;
  std::vector<CheckItem> items_;
  std::vector<char> text_;  // The strings of `items_`.
};

// Checks that name an unknown budget or tier. It may have just been created, so they wait until the
// coordinator has acknowledged a frame that was sent after they arrived. Not thread-safe.
class UnresolvedCheckQueue {
 public:
  static constexpr std::size_t kMaxSize = 16'384;

  // Returns false if the queue is full or a name is too long. `sequence` is that of the awaited
  // frame.
  bool add(const Check& check, RequestId request_id, std::uint64_t sequence, Time now) {
    for (const CheckItem& item : check.items) {
      if (item.budget.size() > kMaxNameBytes || item.tier.size() > kMaxNameBytes) return false;
    }
    if (checks_.size() >= kMaxSize) return false;
    arrival_by_request_[request_id] = ++arrival_count_;
    QueuedCheck& queued = checks_[arrival_count_] = {
        .request_id = request_id, .sequence = sequence, .arrived_at = now};
    queued.check.assign(check);
    return true;
  }
  void cancel(RequestId request_id) {
    if (auto node = arrival_by_request_.extract(request_id)) checks_.erase(node.mapped());
  }
  [[nodiscard]] std::size_t size() const { return checks_.size(); }
  [[nodiscard]] Time get_deadline() const {
    return checks_.empty() ? kNever : checks_.begin()->second.arrived_at + kCoordinatorTimeout;
  }

  // Calls `resume`, in arrival order, for each check whose frame sequence is at most `acknowledged`
  // or that has waited kCoordinatorTimeout.
  using ResumeCallback = std::function_ref<void(const Check&, RequestId, Time arrived_at)>;
  void resume_ready_checks(std::uint64_t acknowledged, Time now, ResumeCallback resume) {
    while (!checks_.empty() &&
           (checks_.begin()->second.sequence <= acknowledged || get_deadline() <= now)) {
      const auto node = checks_.extract(checks_.begin());
      const QueuedCheck& queued = node.mapped();
      arrival_by_request_.erase(queued.request_id);
      resume(queued.check.get(), queued.request_id, queued.arrived_at);
    }
  }

 private:
  struct QueuedCheck {
    OwnedCheck check;
    RequestId request_id = 0;
    std::uint64_t sequence = 0;
    Time arrived_at;
  };
  std::map<std::uint64_t, QueuedCheck> checks_;
  std::map<RequestId, std::uint64_t> arrival_by_request_;
  std::uint64_t arrival_count_ = 0;
};

}  // namespace allot::agent
