#pragma once

#include <functional>
#include <string>

#include "coordinator/core/records.h"

namespace allot::coordinator {

// Omits what a restored store must not inherit: the agents, `catalog_version` and `clean_shutdown`.
std::string encode_write_batch(const WriteBatch& batch);
// Throws std::runtime_error.
WriteBatch decode_write_batch(const std::string& bytes);

// Encodes `update` in chunks, each of which ends once it reaches `chunk_bytes`.
// decode_write_batch() reads each chunk, and applying them in order has the effect of `update`.
void split_catalog_update(const CatalogUpdate& update, std::size_t chunk_bytes,
                          std::function_ref<void(const std::string& chunk, bool is_last)> visit);
// Adds `chunk` to `update`. Chunks do not contain `log_index`. Throws std::runtime_error.
void merge_update_chunk(const std::string& chunk, CatalogUpdate& update);

// Appends `record`, without a bucket id, to `bytes`. The stores' bucket logs use this encoding.
void append_bucket_record(const BucketRecord& record, std::string& bytes);
// Throws std::runtime_error.
BucketRecord decode_bucket_record(std::string_view bytes);

}  // namespace allot::coordinator
