#include "tests/sim/simulation/trace_hash.h"

namespace allot::sim {

void TraceHash::mix(const auto&... values) {
  const auto mix_value = [this]<class Value>(const Value& value) {
    if constexpr (std::is_convertible_v<Value, std::string_view>) {
      hash_ = hash_bytes(value, hash_);
    } else {
      hash_ = hash_bytes({reinterpret_cast<const char*>(&value), sizeof value}, hash_);
    }
  };
  (mix_value(values), ...);
}

void TraceHash::add(Time now, std::string_view encoded_frame) { mix(now, encoded_frame); }

void TraceHash::add(Time now, const coordinator::WriteBatch& batch) {
  mix(now, batch.clock, batch.clean_shutdown, batch.generation, batch.catalog_version,
      batch.agents.size(), batch.deleted_agents.size());
  for (const auto& [bucket, record] : batch.bucket_records) {
    mix(bucket.budget, bucket.key);
    if (!record) continue;
    mix(record->generation, record->tier, record->spent, record->fraction, record->at,
        record->write_ahead_tokens, record->valid_until, record->clamped);
    for (const SpendSample& sample : record->spend_samples) mix(sample);
    for (const Receipt& receipt : record->receipts) mix(receipt);
  }
}

void TraceHash::add(Time now, const agent::Decision& decision) {
  mix(now, decision.error);
  if (decision.error != agent::CheckError::kNone) return;
  mix(decision.allowed, decision.degraded, decision.shadow_denied, decision.primary_item_index,
      decision.ticket.has_value());
  for (const agent::ItemDecision& item_decision : decision.items)
    mix(item_decision.reason, item_decision.limit, item_decision.remaining,
        item_decision.retry_after, item_decision.time_until_full);
}

}  // namespace allot::sim
