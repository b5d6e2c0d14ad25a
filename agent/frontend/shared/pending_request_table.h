#pragma once

#include <optional>
#include <vector>

#include "agent/runtime/runtime.h"

namespace allot::agent::runtime {

// Submits one frontend's checks on one loop. For each suspended check it stores a `Pending`, the
// state that the frontend needs to reply later. Must be used on that loop. It does not allocate in
// the steady state.
template <class Pending>
class alignas(64) PendingRequestTable {
 public:
  using CompletionHandler = std::move_only_function<void(Pending&, const Decision&)>;

  // `on_decision` runs on the loop, never inside a call to this table, and may call this table.
  PendingRequestTable(Runtime& runtime, std::size_t loop_index, CompletionHandler on_decision)
      : runtime_(runtime),
        reader_index_{loop_index},
        on_decision_(std::move(on_decision)),
        mailbox_id_(runtime.open_mailbox(loop_index,
                                         [this](RequestId request_id, const Decision& decision) {
                                           if (auto pending = take_pending(request_id))
                                             on_decision_(*pending, decision);
                                         })) {}
  PendingRequestTable(const PendingRequestTable&) = delete;
  PendingRequestTable& operator=(const PendingRequestTable&) = delete;

  [[nodiscard]] ReaderIndex get_reader_index() const { return reader_index_; }

  // Returns the decision, which is valid until the next call and while the strings of `check` are.
  // If the check is suspended, stores make_pending(request_id) and returns null.
  template <class MakePending>
  const Decision* submit_check(const Check& check, Time now, MakePending make_pending) {
    if (free_ids_.empty()) {
      slots_.emplace_back();
      free_ids_.push_back(mailbox_id_ | (slots_.size() - 1));
    }
    const RequestId request_id = free_ids_.back();
    if (runtime_.check(reader_index_, check, request_id, now, decision_)) return &decision_;
    free_ids_.pop_back();
    get_slot(request_id) = {request_id, make_pending(request_id)};
    return nullptr;
  }

  // Cancels the check, which then spends nothing. Returns nullopt if it has already completed.
  std::optional<Pending> cancel_request(RequestId request_id) {
    auto pending = take_pending(request_id);
    if (pending) runtime_.cancel_request(request_id);
    return pending;
  }

 private:
  // A RequestId holds the mailbox, the slot's generation and the slot index, from high bits to low.
  // kMaxPendingChecks is far below the number of slot indexes.
  static constexpr RequestId kGenerationStep = RequestId{1} << 24;
  static constexpr RequestId kFrontendIdMask = (RequestId{1} << kFrontendIdBits) - 1;

  struct Slot {
    RequestId request_id = 0;
    std::optional<Pending> pending;
  };

  Slot& get_slot(RequestId request_id) { return slots_[request_id % kGenerationStep]; }

  std::optional<Pending> take_pending(RequestId request_id) {
    Slot& slot = get_slot(request_id);
    if (slot.request_id != request_id || !slot.pending) return std::nullopt;
    free_ids_.push_back(mailbox_id_ | ((request_id + kGenerationStep) & kFrontendIdMask));
    return std::exchange(slot.pending, std::nullopt);
  }

  Runtime& runtime_;
  ReaderIndex reader_index_;
  CompletionHandler on_decision_;
  RequestId mailbox_id_;
  std::vector<Slot> slots_;
  std::vector<RequestId> free_ids_;  // The next RequestId of each free slot.
  Decision decision_;
};

}  // namespace allot::agent::runtime
