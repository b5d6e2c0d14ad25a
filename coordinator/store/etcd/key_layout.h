#pragma once

#include <charconv>
#include <format>
#include <stdexcept>

#include "common/process/log.h"
#include "coordinator/cluster/cluster_state.h"

// This namespace is private to the directory. EtcdClient throws StoreError; invalid store contents
// throw std::runtime_error.
namespace allot::coordinator::etcd {

// etcd's count of the transactions that modified a key.
using EtcdRevision = std::int64_t;

[[noreturn]] inline void throw_corrupt_store(const std::string& description) {
  throw std::runtime_error("it is corrupt: " + description);
}
[[noreturn]] inline void throw_store_missing() {
  throw std::runtime_error(
      "it is gone; restore it from a backup, or restart to begin an empty one");
}

// The keys in [`start_key`, `end_key`), or only `start_key` if `end_key` is empty.
struct KeyRange {
  std::string start_key;
  std::string end_key;
};
// Returns the range of keys that start with `prefix`, which ends in a slash.
inline KeyRange make_prefix_range(const std::string& prefix) {
  KeyRange range{prefix, prefix};
  ++range.end_key.back();
  return range;
}
// Returns the smallest key that sorts after `key`.
inline std::string get_successor_key(const std::string& key) { return key + '\0'; }

// Numbers in keys, and in values that etcd compares, have a fixed width so that they sort.
inline constexpr std::size_t kHexDigits = 16;
inline std::string to_hex(std::uint64_t number) { return std::format("{:016x}", number); }
// Parses the number at `offset` of `text`. Throws if there is none.
inline std::uint64_t parse_hex(std::string_view text, std::size_t offset = 0) {
  const std::string_view digits = text.substr(std::min(offset, text.size()), kHexDigits);
  std::uint64_t number = 0;
  const char* end = std::from_chars(digits.begin(), digits.end(), number, 16).ptr;
  if (end - digits.begin() != kHexDigits)
    throw_corrupt_store(quote_untrusted(text) + " does not contain a 16-digit hexadecimal number");
  return number;
}

// The keys of one store. etcd deletes leased keys when their member session ends.
struct KeyLayout {
  explicit KeyLayout(const std::string& store_prefix)
      : prefix(store_prefix.ends_with('/') ? store_prefix : store_prefix + '/') {}

  // Covers the cluster state and the catalog log, which are adjacent in key order.
  [[nodiscard]] KeyRange get_watch_range() const {
    return {cluster_state, make_prefix_range(catalog).end_key};
  }
  [[nodiscard]] std::string get_agents_prefix(MemberSessionId session_id) const {
    return agents + to_hex(session_id) + '/';
  }
  [[nodiscard]] std::string get_bucket_log_prefix(std::uint32_t shard) const {
    return std::format("{}{:02}/", bucket_logs, shard);
  }

  std::string prefix;  // Ends in a slash.
  std::string format = prefix + "format";
  std::string agents = prefix + "agents/";  // SESSION/INCARNATION
  std::string cluster_state = prefix + "board/";
  std::string clocks = cluster_state + "clock/";        // SESSION
  std::string head = cluster_state + "head";            // The last CatalogLogIndex.
  std::string identity = cluster_state + "identity";    // Release 0.2.0 ignores it.
  std::string live_sessions = cluster_state + "live/";  // SESSION, leased: its URL.
  std::string assignments = cluster_state + "tenure/";  // ID
  std::string catalog = prefix + "catalog/";            // LOG_INDEX
  std::string chunks = prefix + "chunks/";              // SESSION/BLOB/INDEX
  std::string fences = prefix + "fence/";               // SESSION, leased: its last write's number.
  std::string bucket_logs = prefix + "levels/";         // SHARD/SORT_KEY
};

}  // namespace allot::coordinator::etcd
