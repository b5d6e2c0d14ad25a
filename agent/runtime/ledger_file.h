#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <span>

#include "agent/core/bucket/ledger.h"
#include "common/net/unique_fd.h"

namespace allot::agent::runtime {

// A ledger file is kLedgerHeader and then batches. A batch is its size and its XXH3, each 64 bits
// and little-endian, and then a Batch of ledger.proto. Later records replace earlier ones.
inline constexpr std::string_view kLedgerHeader = "allot-agent-ledger 1\n";

std::string encode_ledger_batch(std::span<const LedgerRecord> records);
// Returns the records in file order. It ignores a last batch that a crash left incomplete, and
// throws std::runtime_error for any other damage or for another format version.
std::vector<LedgerRecord> decode_ledger_file(std::string_view bytes);

using LedgerRecordMap = absl::btree_map<AdjustmentId, LedgerRecord>;

// One process's ledger in --data: an append-only file that is rewritten once it has doubled. It
// exists only while the ledger has records, and is locked so that an agent and its replacement can
// share the directory. Calls block on disk I/O and are not thread-safe. A failure throws
// std::system_error, and the next call rewrites the file.
class LedgerFile {
 public:
  LedgerFile(const std::filesystem::path& directory, Incarnation incarnation);

  void save_changes(std::vector<LedgerRecord> changes);
  // Moves the records of terminated processes into this file, and returns them. A corrupt file is
  // logged once and left in place.
  std::vector<LedgerRecord> adopt_orphans();

 private:
  void rewrite();

  std::filesystem::path path_;
  LedgerRecordMap records_;
  std::optional<net::UniqueFd> file_;
  std::size_t written_count_ = 0;  // Records in the file, including replaced ones.
  bool needs_rewrite_ = false;
  std::set<std::filesystem::path> damaged_paths_;
};

}  // namespace allot::agent::runtime
