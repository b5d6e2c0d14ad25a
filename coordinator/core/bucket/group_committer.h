#pragma once

#include <map>

#include "coordinator/core/bucket/hash_index.h"
#include "coordinator/core/records.h"
#include "coordinator/core/session/outbox.h"

namespace allot::coordinator {

// The last write to each bucket, stored contiguously as in a WriteBatch. Not thread-safe.
class BucketWriteBuffer {
 public:
  using Writes = decltype(WriteBatch::bucket_records);

  explicit BucketWriteBuffer(std::uint64_t seed) : hash_{seed} {}

  [[nodiscard]] bool empty() const { return writes_.empty(); }
  [[nodiscard]] std::size_t size() const { return writes_.size(); }

  // Keeps an existing write to `bucket` unless `replace` is set.
  void put(const BucketId& bucket, std::optional<BucketRecord> record, bool replace) {
    const std::uint64_t hash = hash_(bucket);
    const Index found =
        hash_index_.find(hash, [&](Index index) { return writes_[index].first == bucket; });
    if (found == HashIndex::kNotFound) {
      hash_index_.add(static_cast<Index>(size()), hash,
                      [this](Index index) { return hash_(writes_[index].first); });
      writes_.emplace_back(bucket, std::move(record));
    } else if (replace) {
      writes_[found].second = std::move(record);
    }
  }

  // Empties the buffer, and reserves capacity for the next batch.
  Writes take_writes() {
    const std::size_t reserve_count = std::min(2 * size(), kMaxReservedWrites);
    Writes taken = std::exchange(writes_, {});
    writes_.reserve(reserve_count);
    hash_index_.rebuild(0, [](Index) { return 0; }, reserve_count);
    return taken;
  }

 private:
  using Index = HashIndex::Index;
  static constexpr std::size_t kMaxReservedWrites = 2048;

  BucketHash hash_;
  Writes writes_;
  HashIndex hash_index_;
};

// Groups writes into batches, and defers the messages that depend on them. The next batch grows
// while one is in flight, so a slower disk gets larger batches. Not thread-safe.
class GroupCommitter {
 public:
  GroupCommitter(Outbox& outbox, std::uint64_t seed) : outbox_(outbox), bucket_writes_(seed) {}

  void write_record(const BucketId& bucket, std::optional<BucketRecord> record) {
    bucket_writes_.put(bucket, std::move(record), true);
  }
  void write_record(const AgentRecord& record) { agent_writes_[record.incarnation] = record; }
  void erase_agent(Incarnation incarnation) { agent_writes_[incarnation].reset(); }
  [[nodiscard]] bool has_pending_write(Incarnation agent) const {
    return agent_writes_.contains(agent);
  }
  // Forces a commit even if there are no writes.
  void request_commit() { commit_requested_ = true; }
  // While true, optional writes should wait, or grants would queue behind them.
  [[nodiscard]] bool is_backlogged() const { return bucket_writes_.size() > kBacklogThreshold; }

  // get_commit_sequence() identifies the commit that covers all writes so far.
  using CommitSequence = std::uint64_t;
  [[nodiscard]] CommitSequence get_commit_sequence() const {
    return started_sequence_ + (bucket_writes_.empty() && agent_writes_.empty() ? 0 : 1);
  }
  [[nodiscard]] bool is_committed(CommitSequence sequence) const {
    return committed_sequence_ >= sequence;
  }

  // Sends `message` once all writes so far are committed.
  using Message = Outbox::Message;
  void send_after_commit(LinkId link, Message message);

  // `urgent` forces a batch, even before the retry time of a failing store.
  std::optional<WriteBatch> take_write_batch(Time now, bool urgent);
  // Returns the agent records that were committed.
  std::vector<AgentRecord> complete_commit(bool succeeded, Time now);
  // The last commit failed, or the one in flight has timed out.
  [[nodiscard]] bool is_failing() const { return failing_; }
  [[nodiscard]] Time get_deadline() const;
  void tick(Time now) { failing_ |= in_flight_batch_ && now >= get_deadline(); }

 private:
  static constexpr std::size_t kBacklogThreshold = 2000;
  using DeferredMessages = std::vector<std::pair<LinkId, Message>>;

  void requeue_writes(WriteBatch& failed);

  Outbox& outbox_;
  BucketWriteBuffer bucket_writes_;
  std::map<Incarnation, std::optional<AgentRecord>> agent_writes_;
  bool commit_requested_ = false;
  DeferredMessages next_messages_;
  DeferredMessages in_flight_messages_;
  std::optional<WriteBatch> in_flight_batch_;
  CommitSequence started_sequence_ = 0;  // Counts the batches taken.
  CommitSequence committed_sequence_ = 0;
  bool failing_ = false;
  Time retry_at_ = kNever;
};

}  // namespace allot::coordinator
