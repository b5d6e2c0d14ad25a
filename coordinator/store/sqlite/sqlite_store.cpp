#include "coordinator/store/sqlite/sqlite_store.h"

#include <SQLiteCpp/Transaction.h>
#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sqlite3.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <format>
#include <system_error>

#include "common/net/unique_fd.h"
#include "common/process/log.h"
#include "coordinator/store/sqlite/sqlite_bucket_log.h"
#include "coordinator/store/sqlite/tables.h"

namespace allot::coordinator {
namespace {

namespace fs = std::filesystem;

std::string describe_sqlite_error(const SQLite::Exception& error) {
  switch (error.getErrorCode()) {
    case SQLITE_BUSY:
      return "it is locked: another process is using it";
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
      return std::format("it is corrupt ({}); restore it from a backup", error.what());
    case SQLITE_IOERR:
      return std::format("{} (is the disk full or failing?)", error.what());
    default:
      return error.what();
  }
}

// Runs `action`, and converts its std::runtime_error to a StoreError.
auto with_store_errors(std::string_view verb, const fs::path& file, auto action) {
  std::string error_message;
  try {
    return action();
  } catch (const SQLite::Exception& error) {
    error_message = describe_sqlite_error(error);
  } catch (const std::runtime_error& error) {
    error_message = error.what();
  }
  throw StoreError(std::format("cannot {} the store {}: {}", verb, file.string(), error_message));
}

int check_syscall(int result, const char* action) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), action);
  return result;
}

net::UniqueFd open_directory(const fs::path& path) {
  const int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
  return net::UniqueFd(check_syscall(open(path.c_str(), flags), "cannot open its directory"));
}

// Creates `path` if it is missing. The result holds an exclusive lock on it.
net::UniqueFd lock_directory(const fs::path& path) {
  std::error_code error;
  if (fs::create_directories(path, error)) {
    // Bucket keys may be secrets.
    check_syscall(chmod(path.c_str(), S_IRWXU), "cannot make its new directory private");
    check_syscall(fsync(open_directory(path / "..").get()), "cannot sync its new directory");
  }
  if (error) throw std::system_error(error, "cannot create its directory");
  net::UniqueFd fd = open_directory(path);
  const int result = flock(fd.get(), LOCK_EX | LOCK_NB);
  if (result < 0 && errno == EWOULDBLOCK) {
    throw std::runtime_error("it is locked: another coordinator is using it");
  }
  check_syscall(result, "cannot lock its directory");
  return fd;
}

// The file is created atomically, so an empty or partial file always indicates damage.
void create_database(const fs::path& file, const net::UniqueFd& directory_fd,
                     std::function_ref<void(SQLite::Database&)> populate) {
  if (fs::exists(file.string() + "-wal")) {
    throw std::runtime_error("it is missing, but its -wal file is there; restore or remove both");
  }
  const std::string temporary_file = file.string() + ".new";
  fs::remove(temporary_file);
  const absl::Cleanup remove_temporary_file = [&] { unlink(temporary_file.c_str()); };
  {
    SQLite::Database db(temporary_file, SQLite::OPEN_READWRITE | SQLite::OPEN_CREATE);
    db.exec(
        std::format("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = FULL; BEGIN; "
                    "PRAGMA application_id = {}; {}",
                    tables::kApplicationId, tables::kSchema));
    tables::migrate_schema(db, 1);
    populate(db);
    db.exec("COMMIT");
  }
  fs::rename(temporary_file, file);
  check_syscall(fsync(directory_fd.get()), "cannot sync its directory");
}

void replay_backup(const Store::BatchSource& source, const BootInfo& boot, SQLite::Database& db) {
  tables::TableWriter writer(db);
  SqliteBucketLog bucket_log(db);
  Time clock;
  StoreId backup_id = 0;
  source([&](const WriteBatch& batch) {
    writer.write_batch(batch);
    bucket_log.write_batch(batch);
    clock = std::max(clock, batch.clock);
    if (batch.store_id != 0) backup_id = batch.store_id;
  });
  tables::write_identity(db, make_restored_identity(backup_id, boot.wall_time));
  tables::write_open_marker(db, boot, clock - boot.uptime);
}

// Returns the store's format version.
int verify_database(SQLite::Database& db) {
  if (db.execAndGet("PRAGMA application_id").getInt() != tables::kApplicationId) {
    throw std::runtime_error("it is corrupt, or a database of some other program");
  }
  const int version = db.execAndGet("PRAGMA user_version").getInt();
  if (version < 1 || version > tables::get_format_version()) {
    throw std::runtime_error(
        std::format("its format is version {}, and this coordinator reads 1 to {}; a newer one may "
                    "have written it",
                    version, tables::get_format_version()));
  }
  const std::string check_result = db.execAndGet("PRAGMA quick_check(1)").getString();
  if (check_result != "ok") throw SQLite::Exception(quote_untrusted(check_result), SQLITE_CORRUPT);
  return version;
}

SQLite::Database open_database(const fs::path& file, const net::UniqueFd& directory_fd,
                               const StoreIdentity& new_identity) {
  if (!fs::exists(fs::symlink_status(file))) {
    create_database(file, directory_fd,
                    [&](SQLite::Database& db) { tables::write_identity(db, new_identity); });
  }
  // SQLite would treat an empty file as a new database, and pad a truncated page with zeros.
  const std::uintmax_t size = fs::file_size(file);
  if (size == 0) throw SQLite::Exception("the file is empty", SQLITE_CORRUPT);
  SQLite::Database db(file.string(), SQLite::OPEN_READWRITE);
  db.exec("PRAGMA locking_mode = EXCLUSIVE");
  const int version = verify_database(db);
  const bool recovering =
      fs::exists(file.string() + "-wal") && fs::file_size(file.string() + "-wal") > 0;
  if (!recovering && size % db.execAndGet("PRAGMA page_size").getUInt() != 0) {
    throw SQLite::Exception("the file is truncated", SQLITE_CORRUPT);
  }
  db.exec(
      "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY; "
      "PRAGMA cache_size = -1024; PRAGMA secure_delete = FAST; PRAGMA journal_size_limit = "
      "67108864");
  {
    SQLite::Transaction transaction(db);
    tables::migrate_schema(db, version);
    transaction.commit();
  }
  return db;
}

class SqliteStore final : public Store {
 public:
  SqliteStore(const fs::path& file, const BootInfo& boot, StoreOrigin origin)
      : file_path_(file),
        directory_fd_(lock_directory(file.parent_path())),
        db_(open_database(file, directory_fd_, make_new_identity(origin, boot.wall_time))),
        writer_(db_),
        snapshot_(tables::read_snapshot(db_)),
        clock_offset_(tables::compute_resume_offset(db_, boot)) {
    tables::write_open_marker(db_, boot, clock_offset_);
    checkpoint_wal();
  }

  Snapshot take_snapshot() override { return std::move(snapshot_); }
  [[nodiscard]] Duration get_clock_offset() const override { return clock_offset_; }

  void read_buckets(BucketVisitor visit) override {
    with_store_errors("read", file_path_, [&] {
      for (std::size_t index = 0; index < SqliteBucketLog::kPartitionCount; ++index)
        get_bucket_log().read_partition(index, visit);
    });
  }

  WriteBatch read_page(Position& position) override {
    return with_store_errors("read", file_path_, [&] {
      const bool is_bucket_page = position.table >= Table::kBuckets;
      WriteBatch page = tables::read_catalog_page(db_, position);
      if (is_bucket_page) position = read_bucket_page(position.partition, page);
      return page;
    });
  }

  void commit(const WriteBatch& batch) override {
    try {
      with_store_errors("write", file_path_, [&] {
        SQLite::Transaction transaction(db_);
        writer_.write_batch(batch);
        get_bucket_log().write_batch(batch);
        transaction.commit();
      });
    } catch (const StoreError&) {
      bucket_log_.reset();
      checkpoint_wal();  // A checkpointed WAL is overwritten, so it needs no more disk space.
      throw;
    }
    if (!batch.budgets.empty() || !batch.deleted_budgets.empty()) checkpoint_wal();
  }

  void write_identity(const StoreIdentity& identity) override {
    with_store_errors("write", file_path_, [&] { tables::write_identity(db_, identity); });
  }

 private:
  SqliteBucketLog& get_bucket_log() {
    return bucket_log_ ? *bucket_log_ : bucket_log_.emplace(db_);
  }

  // Fills `page` from the partition at `index` onwards, and returns the position of the next page.
  Position read_bucket_page(std::size_t index, WriteBatch& page) {
    for (std::size_t item_count = 0; index < SqliteBucketLog::kPartitionCount; ++index) {
      if (item_count >= kTargetPageItems) return {.table = Table::kBuckets, .partition = index};
      get_bucket_log().read_partition(index, [&](const BucketId& id, const BucketRecord& record) {
        item_count += 1 + record.spend_samples.size();
        page.bucket_records.emplace_back(id, record);
      });
    }
    return {Table::kEnd};
  }

  // Copies the WAL into the main file. A lost or truncated WAL is undetectable, so budgets and the
  // cleared `clean_shutdown` must not be only there. On failure, the WAL still has them.
  void checkpoint_wal() { db_.tryExec("PRAGMA wal_checkpoint"); }

  fs::path file_path_;
  net::UniqueFd directory_fd_;
  SQLite::Database db_;
  tables::TableWriter writer_;
  std::optional<SqliteBucketLog> bucket_log_;  // Reloaded after a failed commit.
  Snapshot snapshot_;
  Duration clock_offset_;
};

}  // namespace

void restore_sqlite_store(const fs::path& directory, const BootInfo& boot,
                          const Store::BatchSource& source) {
  const fs::path file = directory / kStoreFile;
  with_store_errors("restore", file, [&] {
    const net::UniqueFd directory_fd = lock_directory(directory);
    if (fs::exists(fs::symlink_status(file))) {
      throw std::runtime_error("it already exists; leave out --restore, or use another --data");
    }
    create_database(file, directory_fd,
                    [&](SQLite::Database& db) { replay_backup(source, boot, db); });
  });
}

std::unique_ptr<Store> open_sqlite_store(const fs::path& directory, const BootInfo& boot,
                                         StoreOrigin origin) {
  const fs::path file = directory / kStoreFile;
  return with_store_errors("open", file, [&] {
    return std::make_unique<SqliteStore>(fs::absolute(file), boot, origin);
  });
}

}  // namespace allot::coordinator
