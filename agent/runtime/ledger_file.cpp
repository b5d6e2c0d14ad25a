#include "agent/runtime/ledger_file.h"

#include <sys/stat.h>
#include <boost/endian/buffers.hpp>

#include <cstring>
#include <format>
#include <ranges>

#include "agent/runtime/file_io.h"
#include "agent/runtime/ledger.pb.h"
#include "common/process/text_file.h"
#include "common/wire/convert.h"

namespace allot::agent::runtime {
namespace {

struct BatchHeader {
  boost::endian::little_uint64_buf_t size;
  boost::endian::little_uint64_buf_t checksum;
};

LedgerRecord decode_record(const ledger_file::Record& message) {
  LedgerRecord record{
      .budget = wire::validate_length(message.budget(), kMaxNameBytes, "budget"),
      .budget_id = message.budget_id(),
      .key = wire::validate_length(message.key(), kMaxKeyBytes, "key"),
      .updated_at = WallTime(wire::to_duration(message.updated_at(), "updated_at")),
      .deferred_refund = wire::to_tokens(message.deferred_refund(), "deferred_refund", kMaxSpent),
      .erased = message.erased()};
  wire::read(message.adjustment(), record.adjustment);
  wire::require_in_range(record.adjustment.id.sequence != 0, "sequence");
  return record;
}

constexpr std::string_view kLedgerExtension = ".ledger";
constexpr std::size_t kMaxLedgerBytes = std::size_t{16} << 30;
constexpr std::size_t kLedgerBatchSize = 4096;

// Returns the locked file, or nullopt if its process is running or another has adopted it.
std::optional<net::UniqueFd> lock_orphan(const std::filesystem::path& path) {
  const int result = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (result < 0 && errno == ENOENT) return std::nullopt;
  net::UniqueFd file(check_system_call(result, path));
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) return std::nullopt;
  struct stat status{};
  check_system_call(fstat(file.get(), &status), path);
  return status.st_nlink > 0 ? std::optional(std::move(file)) : std::nullopt;
}

void apply_changes(std::vector<LedgerRecord> changes, LedgerRecordMap& records) {
  for (LedgerRecord& change : changes) {
    const AdjustmentId id = change.adjustment.id;
    if (change.erased) {
      records.erase(id);
    } else {
      records.insert_or_assign(id, std::move(change));
    }
  }
}

}  // namespace

std::string encode_ledger_batch(std::span<const LedgerRecord> records) {
  ledger_file::Batch batch;
  for (const LedgerRecord& record : records) {
    ledger_file::Record& message = *batch.add_records();
    wire::write(record.adjustment, *message.mutable_adjustment());
    message.set_budget(record.budget);
    message.set_budget_id(record.budget_id);
    message.set_key(record.key);
    message.set_updated_at(record.updated_at.time_since_epoch().count());
    message.set_deferred_refund(record.deferred_refund.count());
    message.set_erased(record.erased);
  }
  const std::string body = batch.SerializeAsString();
  BatchHeader header{};
  header.size = body.size();
  header.checksum = hash_bytes(body, 0);
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + body;
}

std::vector<LedgerRecord> decode_ledger_file(std::string_view bytes) {
  if (!bytes.starts_with(kLedgerHeader)) throw std::runtime_error("it is not a ledger of format 1");
  bytes.remove_prefix(kLedgerHeader.size());
  std::vector<LedgerRecord> records;
  for (BatchHeader header{}; bytes.size() >= sizeof header;) {
    std::memcpy(&header, bytes.data(), sizeof header);
    const std::string_view body = bytes.substr(sizeof header, header.size.value());
    bytes.remove_prefix(sizeof header + body.size());
    ledger_file::Batch batch;
    if (hash_bytes(body, 0) != header.checksum.value() ||
        !batch.ParseFromArray(body.data(), static_cast<int>(body.size()))) {
      // A file system may extend a file with zeros before it writes the data.
      if (bytes.find_first_not_of('\0') == std::string_view::npos) break;
      throw std::runtime_error("a batch does not match its checksum");
    }
    for (const ledger_file::Record& record : batch.records())
      records.push_back(decode_record(record));
  }
  return records;
}

LedgerFile::LedgerFile(const std::filesystem::path& directory, Incarnation incarnation)
    : path_(directory / std::format("{:016x}{}", incarnation, kLedgerExtension)) {}

void LedgerFile::save_changes(std::vector<LedgerRecord> changes) {
  if (changes.empty() && !needs_rewrite_) return;
  const std::string batch = encode_ledger_batch(changes);
  written_count_ += changes.size();
  apply_changes(std::move(changes), records_);
  const bool is_oversized = written_count_ > 2 * records_.size() + kLedgerBatchSize;
  // A failed append may leave part of a batch, after which nothing can be appended.
  if (std::exchange(needs_rewrite_, true) || !file_ || records_.empty() || is_oversized) {
    rewrite();
  } else {
    write_and_sync(file_->get(), batch, path_);
  }
  needs_rewrite_ = false;
}

void LedgerFile::rewrite() {
  if (records_.empty()) {
    std::filesystem::remove(path_);
    file_.reset();
  } else {
    std::string bytes(kLedgerHeader);
    for (auto batch : records_ | std::views::values | std::views::chunk(kLedgerBatchSize))
      bytes += encode_ledger_batch(std::ranges::to<std::vector>(batch));
    file_.emplace(replace_file(path_, bytes));
  }
  sync_directory(path_.parent_path());
  written_count_ = records_.size();
}

std::vector<LedgerRecord> LedgerFile::adopt_orphans() {
  LedgerRecordMap orphans;
  std::vector<std::pair<std::filesystem::path, net::UniqueFd>> locked_files;
  for (const std::filesystem::path& path :
       std::filesystem::directory_iterator(path_.parent_path())) {
    if (path.extension() != kLedgerExtension || path == path_ || damaged_paths_.contains(path))
      continue;
    try {
      std::optional<net::UniqueFd> file = lock_orphan(path);
      if (!file) continue;
      apply_changes(decode_ledger_file(read_text_file(path, kMaxLedgerBytes)), orphans);
      locked_files.emplace_back(path, std::move(*file));
    } catch (const std::runtime_error& error) {
      get_logger().error("cannot report the spending in {}: {}", path.string(), error.what());
      damaged_paths_.insert(path);
    }
  }
  auto records = std::ranges::to<std::vector>(orphans | std::views::values);
  save_changes(records);
  for (const auto& [path, file] : locked_files) check_system_call(unlink(path.c_str()), path);
  if (!locked_files.empty()) sync_directory(path_.parent_path());
  return records;
}

}  // namespace allot::agent::runtime
