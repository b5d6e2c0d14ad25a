#include "common/budget/serialization.h"
#include "common/wire/convert.h"

namespace allot::wire {
namespace {

std::int64_t to_wire_micros(Duration duration) {
  return duration == kForever ? kForeverOnWire : duration.count();
}
std::uint64_t get_low_bits(ScaledTokens amount) {
  return static_cast<std::uint64_t>(amount.count());
}
std::uint64_t get_high_bits(ScaledTokens amount) {
  return static_cast<std::uint64_t>(amount.count() >> 64);
}

void write(const TokenRequest& in, pb::TokenRequest& out) {
  out.set_cost(in.cost.count());
  out.set_min_remaining(in.min_remaining.count());
  out.set_mode(static_cast<std::uint32_t>(in.mode));
}

void write(const Refund& in, pb::Refund& out) {
  out.set_tokens(in.tokens.count());
  out.set_spent_at(in.spent_at.time_since_epoch().count());
}

void write(const AdjustmentId& in, pb::AdjustmentId& out) {
  out.set_source(in.source);
  out.set_sequence(in.sequence);
}

void write(const Receipt& in, pb::Receipt& out) {
  write(in.id, *out.mutable_id());
  out.set_recorded_at(in.recorded_at.time_since_epoch().count());
  out.set_unrecorded_tokens(in.unrecorded_tokens.count());
}

void write(const BudgetCounterDelta& in, pb::BudgetCounterDelta& out) {
  out.set_budget(in.budget);
  out.set_allowed(in.allowed);
  out.set_denied(in.denied);
  out.set_allowed_tokens(in.allowed_tokens);
  out.set_denied_tokens(in.denied_tokens);
}

void write(const BucketReport& in, pb::BucketReport& out) {
  out.set_type(static_cast<std::uint32_t>(in.type));
  out.set_budget(in.bucket.budget);
  if (!in.bucket.key.empty()) out.set_key(in.bucket.key);
  out.set_shard(in.shard);
  out.set_generation(in.generation);
  out.set_correlation_id(in.correlation_id);
  if (!in.tier.empty()) out.set_tier(in.tier);
  out.set_leased_capacity(in.leased_capacity.count());
  out.set_unspent_tokens(in.unspent_tokens.count());
  out.set_rate(in.rate.count());
  out.set_released_tokens_low(get_low_bits(in.released_tokens));
  out.set_released_tokens_high(get_high_bits(in.released_tokens));
  out.set_recalled(in.recalled);
  out.set_unleased_permits(in.unleased_permits.count());
  out.set_ticket_ttl(to_wire_micros(in.ticket_ttl));
  out.set_demand(in.demand);
  out.set_typical_cost(in.typical_cost);
  for (const TokenRequest& request : in.token_requests) write(request, *out.add_token_requests());
  out.set_expects_refunds(in.expects_refunds);
  out.set_denied_count(in.denied_count);
  for (const Adjustment& item : in.adjustments) wire::write(item, *out.add_adjustments());
}

void write(const Limit& in, pb::Limit& out) {
  out.set_kind(static_cast<std::uint32_t>(in.kind));
  out.set_monthly(in.monthly);
  out.set_unlimited(in.unlimited);
  out.set_tokens(in.tokens.count());
  out.set_capacity(in.capacity.count());
  out.set_period(to_wire_micros(in.period));
  if (in.time_zone != absl::TimeZone()) out.set_time_zone(in.time_zone.name());
}

void write(const Lease& in, pb::Lease& out) {
  write(in.limit, *out.mutable_limit());
  out.set_leased_capacity(in.increment.capacity.count());
  out.set_tokens_low(get_low_bits(in.increment.tokens));
  out.set_tokens_high(get_high_bits(in.increment.tokens));
  out.set_rate(in.increment.rate.count());
  out.set_duration(to_wire_micros(in.duration));
  out.set_max_leased_capacity(in.max_leased_capacity.count());
  out.set_max_leased_tokens(in.max_leased_tokens.count());
  out.set_max_leased_rate(in.max_leased_rate.count());
  out.set_fallback_fraction(in.fallback_fraction.count());
  out.set_report_interval(to_wire_micros(in.report_interval));
}

void write(const ExhaustionNotice& in, pb::ExhaustionNotice& out) {
  out.set_contended(in.contended);
  out.set_max_available_cost(in.max_available_cost.count());
  out.set_duration(to_wire_micros(in.duration));
  out.set_cost(in.cost.count());
  out.set_retry_after(to_wire_micros(in.retry_after));
}

void write(const Grant& in, pb::Grant& out) {
  out.set_correlation_id(in.correlation_id);
  out.set_status(static_cast<std::uint32_t>(in.status));
  for (const Duration delay : in.retry_delays) out.add_retry_delays(to_wire_micros(delay));
  out.set_coordinator_time(in.coordinator_time.time_since_epoch().count());
  out.set_remaining(in.remaining.count());
  out.set_min_pool_tokens(in.min_pool_tokens.count());
  out.set_time_to_full(to_wire_micros(in.time_to_full));
  if (in.exhaustion) write(*in.exhaustion, *out.mutable_exhaustion());
  if (in.lease) write(*in.lease, *out.mutable_lease());
}

void write(const Recall& in, pb::Recall& out) {
  out.set_budget(in.bucket.budget);
  out.set_key(in.bucket.key);
  out.set_reset(in.reset);
  out.set_release_all(in.release_all);
}

void write(const BudgetDelta& in, pb::CatalogDelta& out) {
  out.set_name(in.name);
  out.set_id(in.id);
  out.set_generation(in.generation);
  if (in.budget) out.set_json(to_json(*in.budget));
}

void write(const LimitSpec& in, pb::LimitSpec& out) {
  out.set_limit(in.limit.count());
  if (in.burst) out.set_burst(in.burst->count());
  out.set_unlimited(in.unlimited);
  if (!in.period) return;
  out.set_period(in.period->length.count());
  out.set_monthly(in.period->monthly);
  out.set_period_text(in.period->text);
}

void write(const OverrideDelta& in, pb::CatalogDelta& out) {
  out.set_name(in.budget);
  out.set_key(in.key);
  if (in.limit_spec) write(*in.limit_spec, *out.mutable_limit_spec());
}

void write(const Hello& in, pb::Hello& out) {
  out.set_protocol_version(in.protocol_version);
  out.set_name(in.name);
  out.set_version(in.version);
  out.set_incarnation(in.incarnation);
  out.set_session(in.session);
  out.set_is_shard_link(in.is_shard_link);
  out.set_catalog_version(in.catalog_version);
  out.set_store_id(in.store.store_id);
  out.set_has_budgets(in.store.has_budgets);
  out.set_contact_age(to_wire_micros(in.store.contact_age));
  out.set_may_change_store(in.may_change_store);
}

void write(const ShardRange& in, pb::ShardRange& out) {
  out.set_first(in.first);
  out.set_count(in.count);
  out.set_epoch(in.epoch);
}

void write(const ShardMap& in, pb::ShardMap& out) {
  for (const ShardRange& range : in.shards) write(range, *out.add_shards());
  for (const std::string& url : in.coordinator_urls) out.add_coordinator_urls(url);
}

void write(const HelloAck& in, pb::HelloAck& out) {
  out.set_protocol_version(in.protocol_version);
  for (const ShardRange& range : in.shards) write(range, *out.add_shards());
  out.set_last_sequence(in.last_sequence);
  out.set_replaces_catalog(in.replaces_catalog);
  out.set_sends_receipts(in.sends_receipts);
  out.set_store_id(in.store_id);
}

}  // namespace

void write(const Adjustment& in, pb::Adjustment& out) {
  write(in.id, *out.mutable_id());
  out.set_previous_sequence(in.previous_sequence);
  if (!in.tier.empty()) out.set_tier(in.tier);
  out.set_charge(in.charge.count());
  out.set_fallback_spent_tokens(in.fallback_spent_tokens.count());
  for (const Refund& refund : in.refunds) write(refund, *out.add_refunds());
}

void write(const AgentFrame& in, pb::AgentFrame& out) {
  if (in.hello) write(*in.hello, *out.mutable_hello());
  out.set_sequence(in.sequence);
  out.set_epoch(in.epoch);
  for (const BucketReport& report : in.reports) write(report, *out.add_reports());
  for (const BudgetCounterDelta& delta : in.counter_deltas) write(delta, *out.add_counter_deltas());
  out.set_synced(in.synced);
  out.set_shutting_down(in.shutting_down);
  for (const AdjustmentId& watermark : in.watermarks) write(watermark, *out.add_watermarks());
}

void write(const CoordinatorFrame& in, pb::CoordinatorFrame& out) {
  if (!in.error.empty()) out.set_error(in.error);
  if (in.hello_ack) write(*in.hello_ack, *out.mutable_hello_ack());
  out.set_acknowledged_sequence(in.acknowledged_sequence);
  out.set_wall_time(in.wall_time.time_since_epoch().count());
  out.set_fleet_size(in.fleet_size);
  for (const CatalogDelta& delta : in.catalog_deltas) {
    std::visit([&](const auto& item) { write(item, *out.add_catalog_deltas()); }, delta);
  }
  out.set_catalog_version(in.catalog_version);
  for (const Grant& grant : in.grants) write(grant, *out.add_grants());
  for (const Recall& recall : in.recalls) write(recall, *out.add_recalls());
  if (in.shard_map) write(*in.shard_map, *out.mutable_shard_map());
  for (const Receipt& receipt : in.receipts) write(receipt, *out.add_receipts());
  out.set_mismatched_store_id(in.mismatched_store_id);
}

}  // namespace allot::wire
