#include "coordinator/core/bucket/group_committer.h"

#include <iterator>

namespace allot::coordinator {

void GroupCommitter::send_after_commit(LinkId link, Message message) {
  if (!bucket_writes_.empty() || !agent_writes_.empty()) {
    next_messages_.emplace_back(link, std::move(message));
  } else if (in_flight_batch_) {
    in_flight_messages_.emplace_back(link, std::move(message));
  } else {
    outbox_.send_message(link, std::move(message));
  }
}

Time GroupCommitter::get_deadline() const {
  constexpr Duration kCommitTimeout = std::chrono::seconds(2);
  if (!in_flight_batch_) return retry_at_;
  return failing_ ? kNever : in_flight_batch_->clock + kCommitTimeout;
}

std::optional<WriteBatch> GroupCommitter::take_write_batch(Time now, bool urgent) {
  const bool is_due = failing_
                          ? now >= retry_at_
                          : commit_requested_ || !bucket_writes_.empty() || !agent_writes_.empty();
  if (in_flight_batch_ || !(is_due || urgent)) return std::nullopt;
  WriteBatch batch{.clock = now};
  for (auto& [incarnation, record] : std::exchange(agent_writes_, {})) {
    if (record) {
      batch.agents.push_back(std::move(*record));
    } else {
      batch.deleted_agents.push_back(incarnation);
    }
  }
  batch.bucket_records = bucket_writes_.take_writes();
  ++started_sequence_;
  commit_requested_ = false;
  retry_at_ = kNever;
  in_flight_messages_.swap(next_messages_);
  in_flight_batch_ = batch;
  return batch;
}

std::vector<AgentRecord> GroupCommitter::complete_commit(bool succeeded, Time now) {
  WriteBatch batch = *std::exchange(in_flight_batch_, std::nullopt);
  failing_ = !succeeded;
  if (!succeeded) {
    requeue_writes(batch);
    retry_at_ = now + kReportInterval;
    return {};
  }
  committed_sequence_ = started_sequence_;
  for (auto& [link, message] : in_flight_messages_) outbox_.send_message(link, std::move(message));
  in_flight_messages_.clear();
  return std::move(batch.agents);
}

// Writes made since `failed` was taken are newer, and take precedence.
void GroupCommitter::requeue_writes(WriteBatch& failed) {
  for (auto& [bucket, record] : failed.bucket_records)
    bucket_writes_.put(bucket, std::move(record), false);
  for (const AgentRecord& record : failed.agents)
    agent_writes_.try_emplace(record.incarnation, record);
  for (const Incarnation incarnation : failed.deleted_agents)
    agent_writes_.try_emplace(incarnation);
  std::ranges::move(next_messages_, std::back_inserter(in_flight_messages_));
  next_messages_ = std::exchange(in_flight_messages_, {});
}

}  // namespace allot::coordinator
