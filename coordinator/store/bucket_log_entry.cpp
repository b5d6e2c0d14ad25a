#include "coordinator/store/bucket_log_entry.h"

#include <boost/unordered/unordered_flat_set.hpp>

#include <stdexcept>

#include "coordinator/store/backup/backup_codec.h"

namespace allot::coordinator {
namespace {

namespace endian = boost::endian;

void require_min_size(std::string_view bytes, std::size_t size) {
  if (bytes.size() < size) throw std::runtime_error("it is corrupt: a bucket record is truncated");
}

}  // namespace

BucketLogEntry::BucketLogEntry(std::string_view entries) : bytes_(entries) {
  require_min_size(entries, kKeyOffset);
  const std::size_t size = get_key_end_offset() + std::max(load_field<std::uint32_t>(0), 1U) - 1;
  require_min_size(entries, size);
  bytes_ = entries.substr(0, size);
}

BucketLogEntry BucketLogEntry::append(const BucketId& bucket,
                                      const std::optional<BucketRecord>& record,
                                      std::string& entries) {
  const std::size_t start = entries.size();
  entries.append(kKeyOffset, '\0').append(bucket.key);
  const std::size_t record_offset = entries.size();
  if (record) append_bucket_record(*record, entries);
  auto* header = reinterpret_cast<unsigned char*>(&entries[start]);
  endian::store_little_u32(
      header, record ? static_cast<std::uint32_t>(entries.size() - record_offset + 1) : 0);
  endian::store_little_u16(header + kKeySizeOffset, static_cast<std::uint16_t>(bucket.key.size()));
  endian::store_little_u64(header + kBudgetIdOffset, bucket.budget);
  return BucketLogEntry(std::string_view(entries).substr(start));
}

BucketRecord BucketLogEntry::decode_record() const {
  return decode_bucket_record(bytes_.substr(get_key_end_offset()));
}

void for_each_entry(std::string_view entries, EntryVisitor visit) {
  while (!entries.empty()) {
    const BucketLogEntry entry(entries);
    visit(entry);
    entries.remove_prefix(entry.get_bytes().size());
  }
}

void for_each_live_entry(std::string_view entries, EntryVisitor visit) {
  std::vector<BucketLogEntry> parsed;
  for_each_entry(entries, [&](const BucketLogEntry& entry) { parsed.push_back(entry); });
  boost::unordered_flat_set<std::string_view, std::hash<std::string_view>> seen_ids(parsed.size());
  for (; !parsed.empty(); parsed.pop_back()) {
    if (seen_ids.insert(parsed.back().get_id_bytes()).second && !parsed.back().is_tombstone())
      visit(parsed.back());
  }
}

}  // namespace allot::coordinator
