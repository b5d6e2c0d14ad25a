#pragma once

#include "coordinator/store/etcd/key_layout.h"

// The encodings of the values stored in etcd. Decoding throws std::runtime_error.
namespace allot::coordinator::etcd {

// `id` and `version` are not encoded.
std::string encode_assignment(const ShardAssignment& assignment);
ShardAssignment decode_assignment(const std::string& bytes);

// `incarnation` is not encoded.
std::string encode_agent(const AgentRecord& agent);
AgentRecord decode_agent(const std::string& bytes);

std::string encode_identity(const StoreIdentity& identity);
StoreIdentity decode_identity(const std::string& bytes);

// The encoding preserves order.
std::string encode_clock(Time clock);
Time decode_clock(const std::string& bytes);

// A CatalogUpdate, or the full catalog at one log index, in split_catalog_update()'s chunks.
struct CatalogEntry {
  bool is_full_catalog = false;
  std::string inline_chunk;  // The only chunk, if `chunk_count` is 0.
  std::string blob_prefix;   // The chunks' key prefix, relative to KeyLayout::chunks.
  std::uint64_t chunk_count = 0;
  std::uint64_t total_bytes = 0;  // Of all the chunks.
};
std::string encode_catalog_entry(const CatalogEntry& entry);
CatalogEntry decode_catalog_entry(const std::string& bytes);

// Batches of bucket log entries are stored as zstd frames. etcd's JSON gateway takes about 40 ns
// per byte, far more than compression takes to save one.
std::string compress_batch(std::string_view bytes);
// Appends the result to `bytes`.
void decompress_batch(std::string_view compressed, std::string& bytes);

}  // namespace allot::coordinator::etcd
