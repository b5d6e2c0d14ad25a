#pragma once

#include <deque>
#include <optional>

#include "coordinator/store/etcd/etcd_client.h"

namespace allot::coordinator::etcd {

// Decides when to compact etcd's history, which retains every written value until then. Each member
// session accounts for its own writes. Not thread-safe.
class CompactionPolicy {
 public:
  static constexpr Duration kRetention = std::chrono::minutes(5);
  // The total for all sessions. Between half of this and all of it is retained.
  static constexpr std::uint64_t kMaxHistoryBytes = 256 << 20;

  struct Sample {
    Time sampled_at;
    EtcdRevision revision = 0;
    std::uint64_t written_bytes = 0;  // This session's cumulative total.
  };

  // Returns the revision to compact to if compaction is due. It stays due until
  // record_compaction().
  std::optional<EtcdRevision> record_sample(Sample sample, std::size_t live_session_count);
  void record_compaction(EtcdRevision revision);
  // Makes compaction to `revision` due. It must be older than kRetention and than every sample.
  void record_expired_revision(EtcdRevision revision, Time now);

 private:
  std::deque<Sample> samples_;
};

// Compacts etcd's history as CompactionPolicy decides. A session shorter than kRetention compacts
// none of its writes, so each session first compacts the expired history of earlier ones.
class Compactor {
 public:
  // The delay after a failure starts at the minimum, and doubles.
  static constexpr Duration kMinRetryDelay = std::chrono::seconds(1);
  static constexpr Duration kMaxRetryDelay = std::chrono::minutes(1);

  // Throws StoreError if a request fails.
  void compact_if_due(EtcdClient& client, std::size_t live_session_count);

 private:
  CompactionPolicy policy_;
  bool searched_earlier_sessions_ = false;
  Time retry_at_;
  Duration retry_delay_ = kMinRetryDelay;
};

}  // namespace allot::coordinator::etcd
