#include "coordinator/store/etcd/compaction_policy.h"

#include <algorithm>
#include <format>

#include "common/process/clock.h"
#include "coordinator/store/etcd/values.h"

namespace allot::coordinator::etcd {
namespace {

// History may exceed CompactionPolicy::kRetention by this much, which spaces out compactions.
constexpr Duration kCompactionInterval = std::chrono::seconds(30);

// Returns the maximum of the session clocks in `response`, if any.
std::optional<Time> get_max_clock(const EtcdResponse& response) {
  std::optional<Time> max_clock;
  for (const KeyValue& key_value : response.key_values)
    max_clock = std::max(max_clock, std::optional(decode_clock(key_value.value)));
  return max_clock;
}

// Bisects etcd's history for the last revision that has expired by the session clocks. They advance
// no faster than real time, and kCompactionInterval covers the age of their readings.
std::optional<EtcdRevision> find_expired_revision(EtcdClient& client) {
  const KeyRange clocks = make_prefix_range(client.get_keys().clocks);
  const EtcdResponse current = client.read_range({clocks});
  const std::optional<Time> current_clock = get_max_clock(current);
  if (!current_clock) return std::nullopt;
  const Time cutoff = *current_clock - CompactionPolicy::kRetention - kCompactionInterval;
  std::optional<EtcdRevision> expired;
  for (EtcdRevision low = 1, high = current.revision; low < high;) {
    const EtcdRevision middle = low + (high - low) / 2;
    try {
      // A revision from before the store was created has no clock, and so no known age.
      const std::optional<Time> clock = get_max_clock(client.read_range({clocks, middle}));
      if (clock && *clock > cutoff) {
        high = middle;
        continue;
      }
      if (clock) expired = middle;
    } catch (const CompactedError&) {
      expired.reset();
    }
    low = middle + 1;
  }
  return expired;
}

}  // namespace

std::optional<EtcdRevision> CompactionPolicy::record_sample(Sample sample,
                                                            std::size_t live_session_count) {
  samples_.push_back(sample);
  const std::uint64_t max_session_bytes =
      kMaxHistoryBytes / std::max<std::size_t>(live_session_count, 1);
  const auto exceeds_limits = [&](const Sample& older, Duration max_age, std::uint64_t max_bytes) {
    return sample.sampled_at - older.sampled_at > max_age ||
           sample.written_bytes - older.written_bytes > max_bytes;
  };
  if (!exceeds_limits(samples_.front(), kRetention + kCompactionInterval, max_session_bytes))
    return std::nullopt;
  const auto first_retained = std::ranges::find_if_not(samples_, [&](const Sample& older) {
    return exceeds_limits(older, kRetention, max_session_bytes / 2);
  });
  const auto last_expired = std::prev(first_retained);
  const EtcdRevision revision = last_expired->revision;
  // Bounds `samples_` while compaction fails. The first sample remains, so compaction stays due.
  if (last_expired != samples_.begin()) samples_.erase(samples_.begin() + 1, last_expired);
  return revision;
}

void CompactionPolicy::record_compaction(EtcdRevision revision) {
  while (samples_.size() > 1 && samples_.front().revision <= revision) samples_.pop_front();
}

void CompactionPolicy::record_expired_revision(EtcdRevision revision, Time now) {
  samples_.push_front({now - kRetention - 2 * kCompactionInterval, revision});
}

void Compactor::compact_if_due(EtcdClient& client, std::size_t live_session_count) {
  if (!std::exchange(searched_earlier_sessions_, true)) {
    if (const auto expired = find_expired_revision(client))
      policy_.record_expired_revision(*expired, now());
  }
  const EtcdEndpoints& endpoints = client.get_endpoints();
  const auto revision = policy_.record_sample(
      {now(), endpoints.latest_revision, endpoints.written_bytes}, live_session_count);
  if (!revision || now() < retry_at_) return;
  EtcdClient::RetryPolicy retry_policy = EtcdClient::make_write_policy();
  retry_policy.initial_timeout = std::chrono::seconds(1);
  retry_policy.single_cycle = true;
  try {
    client.send_request("kv/compaction", std::format(R"({{"revision":{}}})", *revision),
                        retry_policy);
  } catch (const StoreError& error) {
    retry_at_ = now() + retry_delay_;
    retry_delay_ = std::min(2 * retry_delay_, kMaxRetryDelay);
    throw StoreError(std::format("cannot compact to revision {}: {}", *revision, error.what()));
  }
  retry_delay_ = kMinRetryDelay;
  policy_.record_compaction(*revision);
}

}  // namespace allot::coordinator::etcd
