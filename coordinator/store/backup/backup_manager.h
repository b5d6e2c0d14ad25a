#pragma once

#include <map>

#include "coordinator/store/backup/backup_file.h"
#include "coordinator/store/store.h"

namespace allot::coordinator {

// Starting a backup beyond this limit ends the one that has been idle longest.
inline constexpr std::size_t kMaxBackupSessions = 4;
// A backup ends if its client requests no chunk for this long.
inline constexpr Duration kBackupIdleTimeout = std::chrono::seconds(60);

// Copies a store one page at a time, so that commits never wait long. Batches committed between
// pages are appended too, so a backup equals the store at its last page. Use it on the store's
// thread.
class BackupManager {
 public:
  // Identifies the next chunk of one backup. Valid for one read.
  using Cursor = std::uint64_t;
  struct BackupChunk {
    std::string bytes;
    std::optional<Cursor> next_cursor;  // Empty after the last chunk.
  };

  explicit BackupManager(Store& store) : store_(store) {}

  // Starts a backup if `cursor` is empty. Returns std::nullopt if the backup has ended. Throws
  // StoreError.
  std::optional<BackupChunk> read_chunk(std::optional<Cursor> cursor, Time now);
  // Must be called after each successful commit.
  void record_commit(const WriteBatch& batch, Time now);

 private:
  struct BackupSession {
    BackupWriter writer;
    Store::Position position;
    Time last_read_at;
  };

  Store& store_;
  std::map<Cursor, BackupSession> sessions_;
};

// Verifies the entire backup at `path`, and returns a source of its batches. Both throw
// std::runtime_error, as read_backup() does.
Store::BatchSource open_backup(const std::string& path);

}  // namespace allot::coordinator
