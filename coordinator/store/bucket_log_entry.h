#pragma once

// The binary encoding of bucket records, shared by the SQLite and etcd stores.

#include <boost/endian/conversion.hpp>

#include <functional>

#include "coordinator/core/records.h"

namespace allot::coordinator {

// A non-owning view of an entry that sets or deletes one BucketRecord. Layout, little-endian: the
// record's size plus one, or 0 for a tombstone (32 bits); the key's size (16 bits); the budget id
// (64 bits); the key; the record.
class BucketLogEntry {
 public:
  // Views the first entry of `entries`. Throws std::runtime_error if it is truncated.
  explicit BucketLogEntry(std::string_view entries);
  // Appends an entry to `entries`. The result is valid until `entries` changes.
  static BucketLogEntry append(const BucketId& bucket, const std::optional<BucketRecord>& record,
                               std::string& entries);

  [[nodiscard]] std::string_view get_bytes() const { return bytes_; }
  // Returns the budget id and the key.
  [[nodiscard]] std::string_view get_id_bytes() const {
    return bytes_.substr(kBudgetIdOffset, get_key_end_offset() - kBudgetIdOffset);
  }
  [[nodiscard]] BudgetId get_budget_id() const { return load_field<BudgetId>(kBudgetIdOffset); }
  [[nodiscard]] BucketId get_bucket_id() const {
    return {get_budget_id(), std::string(get_id_bytes().substr(sizeof(BudgetId)))};
  }
  [[nodiscard]] bool is_tombstone() const { return load_field<std::uint32_t>(0) == 0; }
  // Requires !is_tombstone(). Throws std::runtime_error if the record is malformed.
  [[nodiscard]] BucketRecord decode_record() const;

 private:
  static constexpr std::size_t kKeySizeOffset = 4;
  static constexpr std::size_t kBudgetIdOffset = 6;
  static constexpr std::size_t kKeyOffset = 14;

  template <class Integer>
  [[nodiscard]] Integer load_field(std::size_t offset) const {
    const auto* field = reinterpret_cast<const unsigned char*>(bytes_.data()) + offset;
    return boost::endian::endian_load<Integer, sizeof(Integer), boost::endian::order::little>(
        field);
  }
  [[nodiscard]] std::size_t get_key_end_offset() const {
    return kKeyOffset + load_field<std::uint16_t>(kKeySizeOffset);
  }

  std::string_view bytes_;
};

using EntryVisitor = std::function_ref<void(const BucketLogEntry&)>;
void for_each_entry(std::string_view entries, EntryVisitor visit);
// Visits the last entry of each bucket, unless it is a tombstone.
void for_each_live_entry(std::string_view entries, EntryVisitor visit);

}  // namespace allot::coordinator
