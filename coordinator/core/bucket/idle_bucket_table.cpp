#include "coordinator/core/bucket/idle_bucket_table.h"

#include <cstring>

#include "common/base/prefetch.h"

namespace allot::coordinator {
namespace {

using Uint128 = unsigned __int128;

// Flags in the low bits of the varint that holds the tier.
constexpr std::uint64_t kPersistedFlag = 1;
constexpr std::uint64_t kSpendSamplesFlag = 2;
constexpr std::uint64_t kClampedFlag = 4;
constexpr unsigned kFlagBits = 3;

// Seven bits per byte, least significant first; the top bit marks a continuation.
template <class Number>
void write_varint(char*& out, Number number) {
  for (; number >= 0x80; number >>= 7U) *out++ = static_cast<char>(number | 0x80U);
  *out++ = static_cast<char>(number);
}

template <class Number = std::uint64_t>
Number read_varint(const char*& in) {
  Number number = 0;
  for (unsigned shift = 0;; shift += 7) {
    const auto byte = static_cast<unsigned char>(*in++);
    number |= static_cast<Number>(byte & 0x7FU) << shift;
    if (byte < 0x80) return number;
  }
}

void write_varint_time(char*& out, Time time) {
  write_varint<std::uint64_t>(out, time.time_since_epoch().count());
}
Time read_varint_time(const char*& in) { return Time(Duration(read_varint(in))); }

PackedBucket::IdView read_bucket_id(const char*& in) {
  const BudgetId budget = read_varint(in);
  const std::size_t size = read_varint(in);
  return {budget, {std::exchange(in, in + size), size}};
}

}  // namespace

PackedBucket::PackedBucket(IdView id, const IdleBucket& idle, std::string& scratch) {
  constexpr std::size_t kMaxFixedBytes = 112;
  constexpr std::size_t kMaxSampleBytes = 20;
  const MeterState& meter_state = idle.meter_state;
  const std::size_t max_bytes =
      kMaxFixedBytes + id.key.size() + kMaxSampleBytes * meter_state.spend_samples.size();
  if (scratch.size() < max_bytes) scratch.resize(max_bytes);
  char* out = scratch.data();
  write_varint(out, id.budget);
  write_varint(out, id.key.size());
  out = std::ranges::copy(id.key, out).out;
  write_varint(out, idle.generation - id.budget);
  write_varint(out, std::uint64_t{idle.tier} << kFlagBits | (idle.persisted ? kPersistedFlag : 0) |
                        (meter_state.spend_samples.empty() ? 0 : kSpendSamplesFlag) |
                        (meter_state.clamped.amount ? kClampedFlag : 0));
  write_varint_time(out, meter_state.reference_time);
  write_varint<Uint128>(out, meter_state.spent.count());
  if (meter_state.clamped.amount) {
    write_varint<Uint128>(out, meter_state.clamped.amount.count());
    write_varint(out, std::bit_cast<std::uint64_t>(meter_state.clamped.rate_per_second));
  }
  if (!meter_state.spend_samples.empty()) write_varint(out, meter_state.spend_samples.size());
  for (const SpendSample& sample : meter_state.spend_samples) {
    write_varint_time(out, sample.timestamp);
    write_varint<std::uint64_t>(out, sample.tokens.count());
  }
  const std::size_t size = out - scratch.data();
  char* buffer = size < bytes_.size() ? &bytes_[1] : new char[size];
  std::memcpy(buffer, scratch.data(), size);
  if (size < bytes_.size()) return;
  bytes_[0] = 1;
  std::memcpy(&bytes_[1], static_cast<const void*>(&buffer), sizeof buffer);
}

PackedBucket::~PackedBucket() {
  if (bytes_[0] != 0) delete[] get_heap_buffer();
}

char* PackedBucket::get_heap_buffer() const {
  char* buffer = nullptr;
  std::memcpy(static_cast<void*>(&buffer), &bytes_[1], sizeof buffer);
  return buffer;
}

PackedBucket::IdView PackedBucket::get_id() const {
  const char* in = data();
  return read_bucket_id(in);
}

IdleBucket PackedBucket::unpack() const {
  const char* in = data();
  IdleBucket idle{.generation = read_bucket_id(in).budget};
  idle.generation += read_varint(in);
  const std::uint64_t flags = read_varint(in);
  idle.tier = static_cast<TierId>(flags >> kFlagBits);
  idle.persisted = (flags & kPersistedFlag) != 0;
  idle.meter_state.reference_time = read_varint_time(in);
  idle.meter_state.spent = ScaledTokens(static_cast<__int128>(read_varint<Uint128>(in)));
  if ((flags & kClampedFlag) != 0) {
    idle.meter_state.clamped = {ScaledTokens(static_cast<__int128>(read_varint<Uint128>(in))),
                                std::bit_cast<double>(read_varint(in))};
  }
  if ((flags & kSpendSamplesFlag) != 0) idle.meter_state.spend_samples.resize(read_varint(in));
  for (SpendSample& sample : idle.meter_state.spend_samples)
    sample = {read_varint_time(in), Tokens(static_cast<std::int64_t>(read_varint(in)))};
  return idle;
}

HashIndex::Index IdleBucketTable::Partition::find(const BucketId& bucket,
                                                  std::uint64_t hash) const {
  const PackedBucket::IdView id{bucket.budget, bucket.key};
  return hash_index.find(hash, [&](Index index) { return buckets[index].get_id() == id; });
}

std::optional<IdleBucket> IdleBucketTable::find(std::uint32_t shard, const BucketId& bucket) const {
  const std::uint64_t hash = hash_(bucket);
  const Partition* partition = partitions_[get_partition_index(shard, hash)].get();
  const Index index = partition == nullptr ? HashIndex::kNotFound : partition->find(bucket, hash);
  if (index == HashIndex::kNotFound) return std::nullopt;
  return partition->buckets[index].unpack();
}

// For a new bucket, prefetches the position after the last one.
void IdleBucketTable::prefetch_bucket(std::uint32_t shard, const BucketId& bucket) const {
  const std::uint64_t hash = hash_(bucket);
  const Partition* partition = partitions_[get_partition_index(shard, hash)].get();
  if (partition == nullptr || partition->buckets.empty()) return;
  const Index index = partition->hash_index.find(hash, [](Index) { return true; });
  prefetch(index == HashIndex::kNotFound ? &partition->buckets.back() + 1
                                         : &partition->buckets[index]);
}

void IdleBucketTable::put(std::uint32_t shard, const BucketId& bucket, const IdleBucket& idle) {
  const std::uint64_t hash = hash_(bucket);
  std::unique_ptr<Partition>& partition = partitions_[get_partition_index(shard, hash)];
  if (!partition) partition = std::make_unique<Partition>();
  PackedBucket packed({bucket.budget, bucket.key}, idle, scratch_);
  if (const Index index = partition->find(bucket, hash); index != HashIndex::kNotFound) {
    partition->buckets[index] = std::move(packed);
    return;
  }
  partition->hash_index.add(partition->size(), hash, make_hasher(*partition));
  partition->buckets.push_back(std::move(packed));
  ++size_;
}

// The last bucket fills the gap.
void IdleBucketTable::erase(std::uint32_t shard, const BucketId& bucket) {
  const std::uint64_t hash = hash_(bucket);
  Partition* partition = partitions_[get_partition_index(shard, hash)].get();
  const Index index = partition == nullptr ? HashIndex::kNotFound : partition->find(bucket, hash);
  if (index == HashIndex::kNotFound) return;
  partition->hash_index.remove(index, hash);
  if (const Index last = partition->size() - 1; index != last) {
    partition->hash_index.replace_index(last, make_hasher(*partition)(last), index);
    partition->buckets[index] = std::move(partition->buckets.back());
  }
  partition->buckets.pop_back();
  --size_;
}

void IdleBucketTable::for_each(std::size_t partition_index, Visitor visit) const {
  if (!partitions_[partition_index]) return;
  for (const PackedBucket& packed : partitions_[partition_index]->buckets) visit(packed.get_id());
}

void IdleBucketTable::clear(std::uint32_t shard, Visitor visit) {
  for (std::size_t partition_index = shard * kPartitionsPerShard;
       get_shard(partition_index) == shard; ++partition_index) {
    for_each(partition_index, visit);
    if (partitions_[partition_index])
      size_ -= std::exchange(partitions_[partition_index], nullptr)->buckets.size();
  }
}

std::size_t IdleBucketTable::sweep_partition(std::size_t partition_index,
                                             PrefetchCallback prefetch_budget,
                                             SweepCallback callback) {
  constexpr Index kPrefetchCount = 64;
  // Short-lived keys soon refill an emptied partition, so a small one keeps its capacity.
  constexpr Index kMaxRetainedCapacity = 512;
  std::unique_ptr<Partition>& partition = partitions_[partition_index];
  if (!partition) return 0;
  std::deque<PackedBucket>& buckets = partition->buckets;
  const Index previous_size = partition->size();
  Index kept_count = 0;
  for (Index index = 0; index < previous_size; ++index) {
    if (index % kPrefetchCount == 0) {
      const Index end = std::min(previous_size, index + kPrefetchCount);
      for (Index next = index; next < end; ++next) prefetch(&buckets[next]);
      for (Index next = index; next < end; ++next) prefetch_budget(buckets[next].get_id().budget);
    }
    PackedBucket& packed = buckets[index];
    IdleBucket idle = packed.unpack();
    const SweepAction action = callback(packed.get_id(), idle);
    if (action == SweepAction::kUpdate) packed = PackedBucket(packed.get_id(), idle, scratch_);
    if (action != SweepAction::kErase && kept_count++ != index)
      buckets[kept_count - 1] = std::move(packed);
  }
  size_ -= previous_size - kept_count;
  buckets.erase(buckets.begin() + kept_count, buckets.end());
  if (kept_count < previous_size)
    partition->hash_index.rebuild(kept_count, make_hasher(*partition),
                                  std::min(previous_size, kMaxRetainedCapacity));
  if (previous_size == 0) partition.reset();
  return previous_size;
}

}  // namespace allot::coordinator
