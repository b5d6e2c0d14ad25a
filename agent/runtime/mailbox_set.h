#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "agent/core/agent.h"
#include "agent/runtime/event_loop_group.h"
#include "agent/runtime/locks.h"

namespace allot::agent::runtime {

// Copies of decisions and their strings, packed into reusable buffers. Not thread-safe.
class DecisionBatch {
 public:
  void add(RequestId request_id, const Decision& decision);
  // Calls `visit` for each decision in order, and clears the batch.
  void drain(std::function_ref<void(RequestId, const Decision&)> visit);
  [[nodiscard]] bool empty() const { return headers_.empty(); }

 private:
  struct Header {
    RequestId request_id = 0;
    CheckError error = CheckError::kNone;
    bool allowed = false;
    bool degraded = false;
    bool shadow_denied = false;
    std::optional<Ticket> ticket;
    std::size_t primary_item_index = 0;
    std::size_t item_count = 0;
    std::size_t failed_budget_name_size = 0;
  };

  std::vector<Header> headers_;
  // The budget names in these dangle; only their sizes may be read.
  std::vector<ItemDecision> item_decisions_;
  // For each decision, its `failed_budget_name` or the budget names of its items.
  std::string budget_names_;
  Decision current_decision_;
};

// The frontend chooses this many low bits of a RequestId. The rest are the mailbox index.
inline constexpr int kFrontendIdBits = 52;

// Runs with no lock held, so it may call the runtime. The decision is valid until it returns.
using DecisionCallback = std::move_only_function<void(RequestId, const Decision&)>;

// Delivers the decision of each pending check to the event loop that submitted it.
class MailboxSet final : public DecisionListener {
 public:
  MailboxSet(EventLoopGroup& loop_group, BigReaderLock& lock)
      : loop_group_(loop_group), lock_(lock) {}

  // Returns the RequestId bits of a new mailbox. Must be called before the loops run.
  RequestId open_mailbox(std::size_t loop_index, DecisionCallback callback);

  // Requires the write lock.
  void handle_decision(RequestId request_id, const Decision& decision) override;
  // While `scheduled`, loop 0 is not woken, because it is about to call deliver_first_loop(). That
  // saves each pending check one loop iteration. Requires the write lock.
  void set_delivery_scheduled(bool scheduled) { delivery_scheduled_ = scheduled; }
  // Must be called on loop 0, with no lock held.
  void deliver_first_loop();

 private:
  struct Mailbox {
    std::size_t loop_index = 0;
    DecisionCallback callback;
    DecisionBatch incoming;  // Guarded by the loop's reader lock.
    DecisionBatch outgoing;
  };

  void deliver_decisions(Mailbox& mailbox);

  EventLoopGroup& loop_group_;
  BigReaderLock& lock_;
  std::deque<Mailbox> mailboxes_;
  bool delivery_scheduled_ = false;
};

}  // namespace allot::agent::runtime
