#include "agent/runtime/mailbox_set.h"

namespace allot::agent::runtime {

void DecisionBatch::add(RequestId request_id, const Decision& decision) {
  headers_.push_back({request_id, decision.error, decision.allowed, decision.degraded,
                      decision.shadow_denied, decision.ticket, decision.primary_item_index});
  if (decision.error != CheckError::kNone) {
    headers_.back().failed_budget_name_size = decision.failed_budget_name.size();
    budget_names_ += decision.failed_budget_name;
    return;
  }
  headers_.back().item_count = decision.items.size();
  for (const ItemDecision& item : decision.items) {
    item_decisions_.push_back(item);
    budget_names_ += item.budget;
  }
}

void DecisionBatch::drain(std::function_ref<void(RequestId, const Decision&)> visit) {
  const char* next_name = budget_names_.data();
  const auto consume_name = [&](std::size_t size) {
    return std::string_view(std::exchange(next_name, next_name + size), size);
  };
  const ItemDecision* next_item = item_decisions_.data();
  for (const Header& header : headers_) {
    current_decision_.error = header.error;
    current_decision_.failed_budget_name = consume_name(header.failed_budget_name_size);
    current_decision_.allowed = header.allowed;
    current_decision_.degraded = header.degraded;
    current_decision_.shadow_denied = header.shadow_denied;
    current_decision_.ticket = header.ticket;
    current_decision_.primary_item_index = header.primary_item_index;
    current_decision_.items.assign(next_item, next_item + header.item_count);
    next_item += header.item_count;
    for (ItemDecision& item : current_decision_.items)
      item.budget = consume_name(item.budget.size());
    visit(header.request_id, current_decision_);
  }
  headers_.clear();
  item_decisions_.clear();
  budget_names_.clear();
}

RequestId MailboxSet::open_mailbox(std::size_t loop_index, DecisionCallback callback) {
  mailboxes_.push_back({loop_index, std::move(callback)});
  return RequestId{mailboxes_.size() - 1} << kFrontendIdBits;
}

void MailboxSet::handle_decision(RequestId request_id, const Decision& decision) {
  Mailbox& mailbox = mailboxes_[request_id >> kFrontendIdBits];
  const bool is_delivery_scheduled = delivery_scheduled_ && mailbox.loop_index == 0;
  if (mailbox.incoming.empty() && !is_delivery_scheduled) {
    loop_group_.get_loops()[mailbox.loop_index]->post(
        [this, &mailbox] { deliver_decisions(mailbox); });
  }
  mailbox.incoming.add(request_id, decision);
}

void MailboxSet::deliver_first_loop() {
  for (Mailbox& mailbox : mailboxes_) {
    if (mailbox.loop_index == 0) deliver_decisions(mailbox);
  }
}

void MailboxSet::deliver_decisions(Mailbox& mailbox) {
  {
    const auto read_lock = lock_.acquire_read_lock(mailbox.loop_index);
    if (mailbox.incoming.empty()) return;
    std::swap(mailbox.incoming, mailbox.outgoing);
  }
  mailbox.outgoing.drain([&](RequestId request_id, const Decision& decision) {
    mailbox.callback(request_id, decision);
  });
}

}  // namespace allot::agent::runtime
