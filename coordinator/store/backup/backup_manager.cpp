#include "coordinator/store/backup/backup_manager.h"

#include <algorithm>
#include <filesystem>

#include "common/process/random.h"
#include "coordinator/store/backup/backup_codec.h"

namespace allot::coordinator {

std::optional<BackupManager::BackupChunk> BackupManager::read_chunk(std::optional<Cursor> cursor,
                                                                    Time now) {
  BackupSession session;
  if (cursor) {
    auto node = sessions_.extract(*cursor);
    if (!node) return std::nullopt;
    session = std::move(node.mapped());
  } else if (sessions_.size() >= kMaxBackupSessions) {
    const auto get_last_read = [](const auto& entry) { return entry.second.last_read_at; };
    sessions_.erase(std::ranges::min_element(sessions_, {}, get_last_read));
  }
  WriteBatch page = store_.read_page(session.position);
  page.clock = now;
  session.writer.append_batch(encode_write_batch(page));
  if (session.position.table == Store::Table::kEnd) {
    session.writer.append_end_frame();
    return BackupChunk{session.writer.take_bytes()};
  }
  BackupChunk chunk{session.writer.take_bytes(), get_secure_random()};
  session.last_read_at = now;
  sessions_.emplace(*chunk.next_cursor, std::move(session));
  return chunk;
}

void BackupManager::record_commit(const WriteBatch& batch, Time now) {
  if (sessions_.empty()) return;
  const std::string bytes = encode_write_batch(batch);
  std::erase_if(sessions_, [&](const auto& entry) {
    return now - entry.second.last_read_at > kBackupIdleTimeout ||
           entry.second.writer.size() + bytes.size() > kMaxBackupChunkBytes;
  });
  for (auto& [cursor, session] : sessions_) session.writer.append_batch(bytes);
}

Store::BatchSource open_backup(const std::string& path) {
  if (std::filesystem::is_other(path)) {
    throw std::runtime_error("cannot use the backup " + path + ": it is not a regular file");
  }
  Store::BatchSource source = [path](Store::BatchVisitor visit) {
    read_backup(path, [&](const std::string& bytes) { visit(decode_write_batch(bytes)); });
  };
  source([](const WriteBatch& /*batch*/) {});
  return source;
}

}  // namespace allot::coordinator
