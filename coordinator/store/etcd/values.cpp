#include "coordinator/store/etcd/values.h"

#include <zstd.h>

#include "coordinator/store/etcd/values.pb.h"

namespace allot::coordinator::etcd {
namespace {

// The sum of a few values within this bound cannot overflow.
constexpr Duration kMaxStoredDuration = std::chrono::years(10'000);

template <class Message>
Message parse_message(const std::string& bytes, const std::string& description) {
  Message message;
  if (!message.ParseFromString(bytes)) throw_corrupt_store(description + " is malformed");
  return message;
}

Duration decode_duration(std::int64_t microseconds) {
  const Duration duration(microseconds);
  if (duration < -kMaxStoredDuration || duration > kMaxStoredDuration)
    throw_corrupt_store("a time is out of range");
  return duration;
}

}  // namespace

std::string encode_assignment(const ShardAssignment& assignment) {
  etcd_values::ShardAssignment out;
  out.set_session_id(assignment.session_id);
  out.set_state(static_cast<std::uint32_t>(assignment.state));
  out.set_prepared(assignment.progress.prepared);
  out.set_applied(assignment.progress.applied);
  out.set_swept(assignment.progress.swept);
  for (const OwnedShard& owned : assignment.shards) {
    etcd_values::ShardAssignment::OwnedShard& added = *out.add_shards();
    added.set_shard(owned.shard);
    added.set_epoch(owned.epoch);
    added.set_clock_offset(owned.clock_offset.count());
  }
  return out.SerializeAsString();
}

ShardAssignment decode_assignment(const std::string& bytes) {
  const auto in = parse_message<etcd_values::ShardAssignment>(bytes, "a shard assignment");
  if (in.state() > static_cast<std::uint32_t>(ShardAssignment::State::kReleasedUnsaved)) {
    throw_corrupt_store("a shard assignment's state is unknown");
  }
  ShardAssignment assignment{.session_id = in.session_id(),
                             .state = static_cast<ShardAssignment::State>(in.state()),
                             .progress = {in.prepared(), in.applied(), in.swept()}};
  for (const auto& owned : in.shards()) {
    if (owned.shard() >= kShardCount)
      throw_corrupt_store("a shard assignment's shard is out of range");
    assignment.shards.push_back(
        {owned.shard(), owned.epoch(), decode_duration(owned.clock_offset())});
  }
  return assignment;
}

std::string encode_agent(const AgentRecord& agent) {
  etcd_values::AgentRecord out;
  out.set_name(agent.name);
  out.set_version(agent.version);
  if (agent.lost_at) out.set_lost_at(agent.lost_at->time_since_epoch().count());
  return out.SerializeAsString();
}

AgentRecord decode_agent(const std::string& bytes) {
  const auto in = parse_message<etcd_values::AgentRecord>(bytes, "an agent");
  AgentRecord agent{.name = in.name(), .version = in.version()};
  if (in.has_lost_at()) agent.lost_at = Time(decode_duration(in.lost_at()));
  return agent;
}

std::string encode_identity(const StoreIdentity& identity) {
  const auto to_microseconds = [](WallTime time) { return time.time_since_epoch().count(); };
  etcd_values::StoreIdentity out;
  out.set_id(identity.id);
  if (identity.bootstrapped_at) out.set_bootstrapped_at(to_microseconds(*identity.bootstrapped_at));
  if (identity.restored_at) out.set_restored_at(to_microseconds(*identity.restored_at));
  if (identity.adopted_at) out.set_adopted_at(to_microseconds(*identity.adopted_at));
  return out.SerializeAsString();
}

StoreIdentity decode_identity(const std::string& bytes) {
  const auto in = parse_message<etcd_values::StoreIdentity>(bytes, "the store's identity");
  if (in.id() == 0) throw_corrupt_store("the store's id is 0");
  StoreIdentity identity{.id = in.id()};
  if (in.has_bootstrapped_at())
    identity.bootstrapped_at = WallTime(decode_duration(in.bootstrapped_at()));
  if (in.has_restored_at()) identity.restored_at = WallTime(decode_duration(in.restored_at()));
  if (in.has_adopted_at()) identity.adopted_at = WallTime(decode_duration(in.adopted_at()));
  return identity;
}

constexpr std::uint64_t kSignBit = std::uint64_t{1} << 63;

std::string encode_clock(Time clock) { return to_hex(clock.time_since_epoch().count() ^ kSignBit); }

Time decode_clock(const std::string& bytes) {
  return Time(decode_duration(static_cast<std::int64_t>(parse_hex(bytes) ^ kSignBit)));
}

std::string encode_catalog_entry(const CatalogEntry& entry) {
  etcd_values::CatalogEntry out;
  out.set_is_full_catalog(entry.is_full_catalog);
  out.set_inline_chunk(entry.inline_chunk);
  out.set_blob_prefix(entry.blob_prefix);
  out.set_chunk_count(entry.chunk_count);
  out.set_total_bytes(entry.total_bytes);
  return out.SerializeAsString();
}

CatalogEntry decode_catalog_entry(const std::string& bytes) {
  const auto in = parse_message<etcd_values::CatalogEntry>(bytes, "a catalog entry");
  if (in.blob_prefix().ends_with('/') != (in.chunk_count() > 0))
    throw_corrupt_store("a catalog entry's blob_prefix does not match its chunk_count");
  return {in.is_full_catalog(), in.inline_chunk(), in.blob_prefix(), in.chunk_count(),
          in.total_bytes()};
}

std::string compress_batch(std::string_view bytes) {
  constexpr int kFastLevel = 1;
  thread_local const std::shared_ptr<ZSTD_CCtx> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  std::string compressed(ZSTD_compressBound(bytes.size()), '\0');
  compressed.resize(ZSTD_compressCCtx(context.get(), compressed.data(), compressed.size(),
                                      bytes.data(), bytes.size(), kFastLevel));
  return compressed;
}

void decompress_batch(std::string_view compressed, std::string& bytes) {
  constexpr std::size_t kMaxBatchBytes = 16 << 20;
  thread_local const std::shared_ptr<ZSTD_DCtx> context(ZSTD_createDCtx(), ZSTD_freeDCtx);
  const auto size = ZSTD_getFrameContentSize(compressed.data(), compressed.size());
  if (size > kMaxBatchBytes) throw_corrupt_store("a batch of bucket records is malformed");
  const std::size_t start = bytes.size();
  bytes.resize(start + size);
  if (ZSTD_decompressDCtx(context.get(), &bytes[start], size, compressed.data(),
                          compressed.size()) != size) {
    throw_corrupt_store("a batch of bucket records is malformed");
  }
}

}  // namespace allot::coordinator::etcd
