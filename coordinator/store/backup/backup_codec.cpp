#include "coordinator/store/backup/backup_codec.h"

#include <cmath>
#include <utility>

#include "common/budget/serialization.h"
#include "coordinator/store/backup/backup.pb.h"
#include "coordinator/store/store.h"

namespace allot::coordinator {
namespace {

std::int64_t to_microseconds(Time time) { return time.time_since_epoch().count(); }
Time decode_time(std::int64_t count) { return Time(Duration(count)); }

Tokens decode_tokens(std::int64_t count) {
  if (!is_storable(Tokens(count))) throw std::runtime_error("a token count in it is out of range");
  return Tokens(count);
}

void encode_record(const BucketRecord& record, backup::BucketRecord& out) {
  out.set_generation(record.generation);
  if (!record.tier.empty()) out.set_tier(record.tier);
  out.set_spent(record.spent.count());
  out.set_fraction(record.fraction);
  out.set_at(to_microseconds(record.at));
  out.set_write_ahead_tokens(record.write_ahead_tokens.count());
  out.set_valid_until(to_microseconds(record.valid_until));
  for (const SpendSample& sample : record.spend_samples) {
    backup::BucketRecord::SpendSample& added = *out.add_spend_samples();
    added.set_timestamp(to_microseconds(sample.timestamp));
    added.set_tokens(sample.tokens.count());
  }
  out.set_clamped(record.clamped.count());
  out.set_clamped_per_second(record.clamped_per_second);
  if (record.burst) out.set_burst(record.burst->count());
  for (const Receipt& receipt : record.receipts) {
    backup::BucketRecord::Receipt& added = *out.add_receipts();
    added.set_source(receipt.id.source);
    added.set_sequence(receipt.id.sequence);
    added.set_recorded_at(to_microseconds(receipt.recorded_at));
    added.set_unrecorded_tokens(receipt.unrecorded_tokens.count());
  }
}

BucketRecord decode_record(const backup::BucketRecord& in) {
  BucketRecord record{.generation = in.generation(),
                      .tier = in.tier(),
                      .spent = decode_tokens(in.spent()),
                      .fraction = in.fraction(),
                      .at = decode_time(in.at()),
                      .write_ahead_tokens = decode_tokens(in.write_ahead_tokens()),
                      .valid_until = decode_time(in.valid_until()),
                      .clamped = decode_tokens(in.clamped()),
                      .clamped_per_second = in.clamped_per_second()};
  if (!std::isfinite(record.clamped_per_second)) {
    throw std::runtime_error("a bucket record's clamped_per_second is not finite");
  }
  if (in.has_burst()) record.burst = decode_tokens(in.burst());
  for (const auto& receipt : in.receipts()) {
    record.receipts.push_back({{receipt.source(), receipt.sequence()},
                               decode_time(receipt.recorded_at()),
                               decode_tokens(receipt.unrecorded_tokens())});
  }
  for (const auto& sample : in.spend_samples()) {
    record.spend_samples.push_back({decode_time(sample.timestamp()), Tokens(sample.tokens())});
  }
  return record;
}

void encode_record(const BudgetRecord& record, backup::BudgetRecord& out) {
  out.set_name(record.revisions.back().budget->name);
  out.set_id(record.id);
  for (const Revision& revision : record.revisions) {
    backup::BudgetRecord::Revision& added = *out.add_revisions();
    added.set_generation(revision.generation);
    added.set_effective_at(to_microseconds(revision.effective_at));
    added.set_json(to_json(*revision.budget));
    added.set_reset(revision.reset);
  }
}

BudgetRecord decode_record(const backup::BudgetRecord& in) {
  if (in.revisions().empty()) throw std::runtime_error("a budget in it has no definition");
  BudgetRecord record{.id = in.id()};
  for (const auto& revision : in.revisions()) {
    auto budget = std::make_shared<const Budget>(parse_budget_json(in.name(), revision.json()));
    record.revisions.push_back({revision.generation(), decode_time(revision.effective_at()),
                                std::move(budget), revision.reset()});
  }
  return record;
}

void encode_record(const OverrideDelta& delta, backup::OverrideDelta& out) {
  out.set_budget(delta.budget);
  out.set_key(delta.key);
  if (!delta.limit_spec) return;
  out.set_json(to_json(*delta.limit_spec));
  out.set_source(std::to_underlying(delta.limit_spec->source));
}

OverrideDelta decode_record(const backup::OverrideDelta& in) {
  if (in.json().empty()) return {in.budget(), in.key(), std::nullopt};
  LimitSpec limit_spec = parse_limit_spec_json(in.json());
  if (in.source() <= std::to_underlying(OverrideSource::kFile))
    limit_spec.source = static_cast<OverrideSource>(in.source());
  return {in.budget(), in.key(), std::move(limit_spec)};
}

// Parses `bytes`, and adds the fields that WriteBatch and CatalogUpdate share to `out`.
backup::WriteBatch merge_shared_fields(const std::string& bytes, auto& out) {
  backup::WriteBatch in;
  if (!in.ParseFromString(bytes)) throw std::runtime_error("a record in it is malformed");
  out.clock = decode_time(in.clock());
  out.generation = in.generation();
  out.purged_budget_ids.append_range(in.purged_budget_ids());
  out.deleted_budgets.append_range(in.deleted_budgets());
  for (const auto& budget : in.budgets()) out.budgets.push_back(decode_record(budget));
  for (const auto& delta : in.overrides()) out.overrides.push_back(decode_record(delta));
  return in;
}

}  // namespace

void append_bucket_record(const BucketRecord& record, std::string& bytes) {
  backup::BucketRecord out;
  encode_record(record, out);
  out.AppendToString(&bytes);
}

BucketRecord decode_bucket_record(std::string_view bytes) {
  backup::BucketRecord in;
  if (!in.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    throw std::runtime_error("a bucket record in it is malformed");
  }
  return decode_record(in);
}

std::string encode_write_batch(const WriteBatch& batch) {
  backup::WriteBatch out;
  out.set_clock(to_microseconds(batch.clock));
  out.set_generation(batch.generation);
  out.set_store_id(batch.store_id);
  for (const auto& [bucket, record] : batch.bucket_records) {
    backup::BucketRecord& added = *out.add_bucket_records();
    added.set_budget(bucket.budget);
    added.set_key(bucket.key);
    record ? encode_record(*record, added) : added.set_deleted(true);
  }
  for (const BudgetId id : batch.purged_budget_ids) out.add_purged_budget_ids(id);
  for (const std::string& name : batch.deleted_budgets) out.add_deleted_budgets(name);
  for (const BudgetRecord& record : batch.budgets) encode_record(record, *out.add_budgets());
  for (const OverrideDelta& delta : batch.overrides) encode_record(delta, *out.add_overrides());
  return out.SerializeAsString();
}

WriteBatch decode_write_batch(const std::string& bytes) {
  WriteBatch batch;
  const backup::WriteBatch in = merge_shared_fields(bytes, batch);
  batch.store_id = in.store_id();
  for (const auto& record : in.bucket_records()) {
    auto& added =
        batch.bucket_records.emplace_back(BucketId{record.budget(), record.key()}, std::nullopt);
    if (!record.deleted()) added.second = decode_record(record);
  }
  return batch;
}

void split_catalog_update(const CatalogUpdate& update, std::size_t chunk_bytes,
                          std::function_ref<void(const std::string& chunk, bool is_last)> visit) {
  backup::WriteBatch out;
  out.set_clock(to_microseconds(update.clock));
  out.set_generation(update.generation);
  out.set_catalog_version(update.catalog_version);
  const std::string header = out.SerializeAsString();
  std::string chunk = header;
  // Concatenating encoded protobuf messages merges them.
  const auto append_items = [&](const auto& items, auto encode_item) {
    for (const auto& item : items) {
      if (chunk.size() >= chunk_bytes) visit(std::exchange(chunk, header), false);
      out.Clear();
      encode_item(item);
      out.AppendToString(&chunk);
    }
  };
  append_items(update.purged_budget_ids, [&](BudgetId id) { out.add_purged_budget_ids(id); });
  append_items(update.deleted_budgets, [&](auto& name) { out.add_deleted_budgets(name); });
  append_items(update.budgets, [&](auto& record) { encode_record(record, *out.add_budgets()); });
  append_items(update.overrides, [&](auto& delta) { encode_record(delta, *out.add_overrides()); });
  append_items(update.resets, [&](const BucketId& bucket) {
    backup::BucketId& added = *out.add_resets();
    added.set_budget(bucket.budget);
    added.set_key(bucket.key);
  });
  visit(chunk, true);
}

void merge_update_chunk(const std::string& chunk, CatalogUpdate& update) {
  const backup::WriteBatch in = merge_shared_fields(chunk, update);
  update.catalog_version = in.catalog_version();
  for (const auto& bucket : in.resets()) update.resets.push_back({bucket.budget(), bucket.key()});
}

}  // namespace allot::coordinator
