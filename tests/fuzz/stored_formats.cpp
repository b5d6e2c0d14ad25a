
#include <format>

#include "agent/runtime/catalog_snapshot.h"
#include "agent/runtime/ledger_file.h"
#include "common/budget/serialization.h"
#include "common/wire/shard.h"
#include "coordinator/store/backup/backup_codec.h"
#include "coordinator/store/backup/backup_file.h"
#include "coordinator/store/bucket_log_entry.h"
#include "coordinator/store/etcd/messages.h"
#include "coordinator/store/etcd/values.h"
#include "tests/fuzz/fuzz_target.h"
#include "tests/support/temp_dir.h"

// Fuzz targets for the formats that the programs read from disk or etcd.
namespace allot::fuzz {
namespace {

namespace stored = coordinator;
namespace etcd = stored::etcd;
using agent::runtime::decode_catalog_snapshot;
using agent::runtime::encode_catalog_snapshot;
using stored::BucketLogEntry;

// `rewrite` decodes and re-encodes its argument, or rejects it with a std::runtime_error.
bool check_round_trip(std::string_view input, std::string (*rewrite)(const std::string&)) {
  std::string written;
  try {
    written = rewrite(std::string(input));
  } catch (const std::runtime_error&) {
    return false;
  }
  require_true(rewrite(written) == written, "re-encoding is idempotent");
  return !input.empty();
}

std::string rewrite_catalog_snapshot(const std::string& text) {
  return encode_catalog_snapshot(decode_catalog_snapshot(text));
}

// No mutation would pass the checksum, so the input is also tried with a valid one.
bool run_catalog_snapshot(std::string_view input) {
  const std::string with_checksum = std::format("{}sum {:016x}\n", input, hash_bytes(input, 0));
  const bool is_valid = check_round_trip(input, rewrite_catalog_snapshot);
  return check_round_trip(with_checksum, rewrite_catalog_snapshot) || is_valid;
}

SeedCorpus make_catalog_snapshot_seeds() {
  test::TempDir directory;
  const std::string text = encode_catalog_snapshot(
      agent::runtime::load_bootstrap_catalog(directory.write_file("budgets", kSampleBudgets), 3));
  return {text, text.substr(0, text.rfind("sum "))};
}

std::string rewrite_ledger(const std::string& bytes) {
  return std::string(agent::runtime::kLedgerHeader) +
         agent::runtime::encode_ledger_batch(agent::runtime::decode_ledger_file(bytes));
}

// The input is also tried as the body of a batch with a valid checksum.
bool run_ledger(std::string_view input) {
  const std::array<std::uint64_t, 2> batch_header{input.size(), hash_bytes(input, 0)};
  std::string file(agent::runtime::kLedgerHeader);
  file.append(reinterpret_cast<const char*>(batch_header.data()), sizeof batch_header)
      .append(input);
  const bool is_file = check_round_trip(input, rewrite_ledger);
  return (check_round_trip(file, rewrite_ledger) && !input.empty()) || is_file;
}

SeedCorpus make_ledger_seeds() {
  const agent::LedgerRecord record{
      {{1, 2}, 0, "pro", Tokens(3), Tokens(4), {{Tokens(5), kUnknownSpendTime}}}, "a", 6, "key"};
  const std::string batch = agent::runtime::encode_ledger_batch(std::array{record});
  return {std::string(agent::runtime::kLedgerHeader) + batch, batch.substr(16)};
}

stored::WriteBatch make_sample_batch() {
  const Time at(std::chrono::seconds(5));
  const auto budget = std::make_shared<const Budget>(parse_budget_json("a", R"({"limit":5})"));
  const stored::BucketRecord record{
      2,         "pro", Tokens(3), 4,   at,         {{at, Tokens(6)}},
      Tokens(7), at,    Tokens(8), 0.5, Tokens(12), {{{9, 10}, at, Tokens(11)}}};
  return {.clock = at,
          .generation = 2,
          .bucket_records = {{{1, "k"}, record},
                             {{1, ""}, stored::BucketRecord()},
                             {{1, "k"}, std::nullopt}},
          .purged_budget_ids = {9},
          .deleted_budgets = {"gone"},
          .budgets = {{1, {{2, at, budget, true}}}},
          .overrides = {{"a", "vip", parse_limit_spec_json(R"({"limit":8})")},
                        {"a", "k", std::nullopt}}};
}

std::string rewrite_batch(const std::string& bytes) {
  return stored::encode_write_batch(stored::decode_write_batch(bytes));
}

bool run_batch(std::string_view input) { return check_round_trip(input, rewrite_batch); }

SeedCorpus make_batch_seeds() { return {stored::encode_write_batch(make_sample_batch())}; }

std::string rewrite_backup(const std::string& bytes) {
  static test::TempDir directory;
  stored::BackupWriter writer;
  stored::read_backup(directory.write_file("backup", bytes),
                      [&](const std::string& batch) { writer.append_batch(batch); });
  writer.append_end_frame();
  std::string written = writer.take_bytes();
  require_true(written == bytes, "a re-encoded backup is byte-identical");
  return written;
}

bool run_backup(std::string_view input) { return check_round_trip(input, rewrite_backup); }

SeedCorpus make_backup_seeds() {
  stored::BackupWriter writer;
  writer.append_batch(stored::encode_write_batch(make_sample_batch()));
  writer.append_batch(stored::encode_write_batch({.generation = 3}));
  writer.append_end_frame();
  return {writer.take_bytes()};
}

std::string rewrite_entries(const std::string& entries) {
  stored::for_each_live_entry(entries, [](const BucketLogEntry& entry) {
    require_true(!entry.is_tombstone(), "a tombstone is not a live entry");
  });
  std::string written;
  stored::for_each_entry(entries, [&](const BucketLogEntry& entry) {
    BucketLogEntry::append(
        entry.get_bucket_id(),
        entry.is_tombstone() ? std::nullopt : std::optional(entry.decode_record()), written);
  });
  return written;
}

bool run_entries(std::string_view input) { return check_round_trip(input, rewrite_entries); }

SeedCorpus make_entries_seeds() {
  std::string entries;
  const stored::WriteBatch batch = make_sample_batch();
  for (const auto& [bucket, record] : batch.bucket_records)
    BucketLogEntry::append(bucket, record, entries);
  return {entries};
}

std::string rewrite_update_chunk(const std::string& chunk) {
  stored::CatalogUpdate update;
  stored::merge_update_chunk(chunk, update);
  std::string joined;
  stored::split_catalog_update(
      update, 64, [&](const std::string& output_chunk, bool) { joined += output_chunk; });
  return joined;
}

std::string recompress_batch(const std::string& compressed) {
  std::string bytes;
  etcd::decompress_batch(compressed, bytes);
  return etcd::compress_batch(bytes);
}

template <auto kEncode, auto kDecode>
std::string rewrite_value(const std::string& bytes) {
  return kEncode(kDecode(bytes));
}

bool run_etcd_value(std::string_view input) {
  bool valid = false;
  for (const auto rewrite :
       {rewrite_update_chunk, recompress_batch,
        rewrite_value<etcd::encode_assignment, etcd::decode_assignment>,
        rewrite_value<etcd::encode_agent, etcd::decode_agent>,
        rewrite_value<etcd::encode_clock, etcd::decode_clock>,
        rewrite_value<etcd::encode_catalog_entry, etcd::decode_catalog_entry>}) {
    valid = check_round_trip(input, rewrite) || valid;
  }
  return valid;
}

SeedCorpus make_etcd_value_seeds() {
  return {make_batch_seeds().front(),
          etcd::compress_batch(make_entries_seeds().front()),
          etcd::encode_assignment(
              {.session_id = 1, .progress = {3, 2, 1}, .shards = {{5, 6, Duration(-7)}}}),
          etcd::encode_agent({1, "agent", "1", Time(Duration(9))}),
          etcd::encode_clock(Time(Duration(9))),
          etcd::encode_catalog_entry({.blob_prefix = "1/2/", .chunk_count = 2, .total_bytes = 9})};
}

bool run_etcd_response(std::string_view input) { return etcd::parse_response(input).error.empty(); }

SeedCorpus make_etcd_response_seeds() {
  return {
      R"({"header":{"revision":"7"},"responses":[{"response_range":{"kvs":[{"key":"YQ=="}]}}]})",
      R"({"result":{"header":{},"events":[{"type":"DELETE","kv":{"mod_revision":"3"}}]}})"};
}

}  // namespace

const FuzzTarget kCatalogSnapshotTarget{"catalog_snapshot", run_catalog_snapshot,
                                        make_catalog_snapshot_seeds};
const FuzzTarget kLedgerTarget{"ledger", run_ledger, make_ledger_seeds};
const FuzzTarget kBackupTarget{"backup", run_backup, make_backup_seeds};
const FuzzTarget kBackupBatchTarget{"backup_batch", run_batch, make_batch_seeds};
const FuzzTarget kBucketLogTarget{"bucket_log", run_entries, make_entries_seeds};
const FuzzTarget kEtcdValueTarget{"etcd_value", run_etcd_value, make_etcd_value_seeds};
const FuzzTarget kEtcdResponseTarget{"etcd_response", run_etcd_response, make_etcd_response_seeds};

}  // namespace allot::fuzz
