#pragma once

#include <functional>
#include <stdexcept>

#include "coordinator/core/records.h"

namespace allot::coordinator {

// The message names the store and the cause, for an operator.
class StoreError : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// Reads the system clock, which may step in either direction.
inline WallTime get_wall_time() {
  return std::chrono::floor<Duration>(std::chrono::system_clock::now());
}

// Returns whether `count` is in the range that the core writes to a BucketRecord.
inline bool is_storable(Tokens count) { return count >= Tokens() && count <= kMaxSpent * 2; }

// Persists the core's records. It has one owner and is not thread-safe. Failures throw StoreError.
class Store {
 public:
  using BucketVisitor = std::function_ref<void(const BucketId&, const BucketRecord&)>;
  using BatchVisitor = std::function_ref<void(const WriteBatch&)>;
  // Produces the batches that fill a new store.
  using BatchSource = std::function<void(BatchVisitor)>;

  enum class Table : std::uint8_t { kBudgets, kOverrides, kBuckets, kEnd };
  // A page of bucket records ends once it has this many records and spend samples.
  static constexpr std::size_t kTargetPageItems = 4096;
  // A lower bound on the next record that read_page() returns.
  struct Position {
    Table table = Table::kBudgets;
    std::string budget;
    std::string key;
    std::size_t partition = 0;  // Of the bucket records.
  };

  virtual ~Store() = default;

  // Returns the contents at the time the store was opened. Call it once.
  virtual Snapshot take_snapshot() = 0;
  virtual void read_buckets(BucketVisitor visit) = 0;
  // Returns the store's id, its generation and as many current records as take a few milliseconds
  // to read, and advances `position` past them. Commits may occur between pages.
  virtual WriteBatch read_page(Position& position) = 0;
  // Durable once it returns. If it throws, a later commit may still succeed.
  virtual void commit(const WriteBatch& batch) = 0;
  // Durable once it returns. `identity.id` must be the snapshot's.
  virtual void write_identity(const StoreIdentity& identity) = 0;
  // The store's clock is allot::now() plus this offset, which is constant while the store is open.
  [[nodiscard]] virtual Duration get_clock_offset() const = 0;
};

}  // namespace allot::coordinator
