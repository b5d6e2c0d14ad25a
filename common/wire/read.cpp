#include "common/budget/serialization.h"
#include "common/wire/convert.h"
#include "common/wire/shard.h"

namespace allot::wire {
namespace {

void read_token_request(const pb::TokenRequest& in, TokenRequest& out) {
  require_in_range(in.cost() >= 1, "token_request.cost");
  out.cost = to_tokens(in.cost(), "token_request.cost");
  out.min_remaining = to_tokens(in.min_remaining(), "token_request.min_remaining");
  out.mode = to_enum(in.mode(), TokenRequest::Mode::kPeek, "token_request.mode");
}

void read_refund(const pb::Refund& in, Refund& out) {
  out.tokens = to_tokens(in.tokens(), "refund.tokens");
  out.spent_at = Time(to_time_since_epoch(in.spent_at(), "refund.spent_at"));
}

// `in` is a pb::Adjustment or a pb::BucketReport.
void read_amounts(const auto& in, Adjustment& out) {
  out.tier = validate_length(in.tier(), kMaxNameBytes, "adjustment.tier");
  out.charge = to_tokens(in.charge(), "adjustment.charge", kMaxSpent);
  out.fallback_spent_tokens =
      to_tokens(in.fallback_spent_tokens(), "adjustment.fallback_spent_tokens", kMaxSpent);
  read_repeated(in.refunds(), out.refunds, kMaxRefunds, "adjustment.refunds", read_refund);
}

void read_report(const pb::BucketReport& in, BucketReport& out) {
  out.type = to_enum(in.type(), BucketReport::Type::kReleaseWithRequestInFlight, "report.type");
  out.bucket.budget = in.budget();
  out.bucket.key = validate_length(in.key(), kMaxKeyBytes, "report.key");
  require_in_range(in.shard() < kShardCount, "report.shard");
  out.shard = in.shard();
  out.generation = in.generation();
  out.correlation_id = in.correlation_id();
  out.tier = validate_length(in.tier(), kMaxNameBytes, "report.tier");
  out.leased_capacity = to_tokens(in.leased_capacity(), "report.leased_capacity");
  out.unspent_tokens = to_tokens(in.unspent_tokens(), "report.unspent_tokens");
  out.rate = to_rate_fraction(in.rate(), "report.rate");
  out.released_tokens = to_scaled_tokens(in.released_tokens_low(), in.released_tokens_high(),
                                         "report.released_tokens");
  out.recalled = in.recalled();
  out.unleased_permits = to_tokens(in.unleased_permits(), "report.unleased_permits", kMaxSpent);
  out.ticket_ttl = to_duration(in.ticket_ttl(), "report.ticket_ttl", kMaxTicketTtl);
  out.demand = to_estimate(in.demand(), "report.demand");
  out.typical_cost = to_estimate(in.typical_cost(), "report.typical_cost");
  require_in_range(out.demand == 0 || out.typical_cost >= 1, "report.typical_cost");
  read_repeated(in.token_requests(), out.token_requests, kMaxTokenRequests, "report.token_requests",
                read_token_request);
  out.expects_refunds = in.expects_refunds();
  read_repeated(in.adjustments(), out.adjustments, kMaxAdjustments, "report.adjustments",
                [](const pb::Adjustment& item, Adjustment& adjustment) { read(item, adjustment); });
  if (in.charge() != 0 || in.fallback_spent_tokens() != 0 || !in.refunds().empty()) {
    read_amounts(in, out.adjustments.emplace_back());
  }
  out.denied_count = in.denied_count();
}

void read_counter_delta(const pb::BudgetCounterDelta& in, BudgetCounterDelta& out) {
  out = {in.budget(), in.allowed(), in.denied(), in.allowed_tokens(), in.denied_tokens()};
}

Hello read_hello(const pb::Hello& in) {
  return {.protocol_version = in.protocol_version(),
          .incarnation = in.incarnation(),
          .session = in.session(),
          .name = validate_length(in.name(), kMaxNameBytes, "hello.name"),
          .version = validate_length(in.version(), kMaxNameBytes, "hello.version"),
          .catalog_version = in.catalog_version(),
          .is_shard_link = in.is_shard_link(),
          .store = {.store_id = in.store_id(),
                    .has_budgets = in.has_budgets(),
                    .contact_age = to_duration_or_forever(in.contact_age(), "hello.contact_age")},
          .may_change_store = in.may_change_store()};
}

constexpr std::size_t kMaxUrlBytes = 2048;
constexpr std::size_t kMaxErrorBytes = 1024;

Limit read_limit(const pb::Limit& in) {
  const Duration period = to_duration(in.period(), "limit.period", kMaxPeriod);
  require_in_range(period >= std::chrono::milliseconds(1), "limit.period");
  return {.kind = to_enum(in.kind(), Kind::kConcurrency, "limit.kind"),
          .monthly = in.monthly(),
          .unlimited = in.unlimited(),
          .tokens = to_tokens(in.tokens(), "limit.tokens"),
          .capacity = to_tokens(in.capacity(), "limit.capacity"),
          .period = period,
          .time_zone = in.time_zone().empty() ? absl::TimeZone() : load_time_zone(in.time_zone())};
}

Lease read_lease(const pb::Lease& in) {
  return {
      .limit = read_limit(in.limit()),
      .increment = {.capacity = to_tokens(in.leased_capacity(), "lease.leased_capacity"),
                    .tokens = to_scaled_tokens(in.tokens_low(), in.tokens_high(), "lease.tokens"),
                    .rate = to_rate_fraction(in.rate(), "lease.rate")},
      .duration = to_duration(in.duration(), "lease.duration"),
      .max_leased_capacity = to_tokens(in.max_leased_capacity(), "lease.max_leased_capacity"),
      .max_leased_tokens = to_tokens(in.max_leased_tokens(), "lease.max_leased_tokens"),
      .max_leased_rate = to_rate_fraction(in.max_leased_rate(), "lease.max_leased_rate"),
      .fallback_fraction = to_rate_fraction(in.fallback_fraction(), "lease.fallback_fraction"),
      .report_interval = to_duration(in.report_interval(), "lease.report_interval")};
}

ExhaustionNotice read_exhaustion_notice(const pb::ExhaustionNotice& in) {
  return {.max_available_cost = to_tokens(in.max_available_cost(), "exhaustion.max_available_cost"),
          .duration = to_duration(in.duration(), "exhaustion.duration"),
          .cost = to_tokens(in.cost(), "exhaustion.cost"),
          .retry_after = to_duration_or_forever(in.retry_after(), "exhaustion.retry_after"),
          .contended = in.contended()};
}

void read_grant(const pb::Grant& in, Grant& out) {
  out.correlation_id = in.correlation_id();
  out.status = to_enum(in.status(), Grant::Status::kOverloaded, "grant.status");
  read_repeated(in.retry_delays(), out.retry_delays, kMaxTokenRequests, "grant.retry_delays",
                [](std::int64_t micros, Duration& delay) {
                  delay = to_duration_or_forever(micros, "grant.retry_delays");
                });
  out.coordinator_time = Time(to_time_since_epoch(in.coordinator_time(), "grant.coordinator_time"));
  out.remaining = to_tokens(in.remaining(), "grant.remaining");
  out.min_pool_tokens = to_tokens(in.min_pool_tokens(), "grant.min_pool_tokens");
  out.time_to_full = to_duration_or_forever(in.time_to_full(), "grant.time_to_full");
  out.exhaustion =
      in.has_exhaustion() ? std::optional(read_exhaustion_notice(in.exhaustion())) : std::nullopt;
  out.lease = in.has_lease() ? std::optional(read_lease(in.lease())) : std::nullopt;
}

void read_recall(const pb::Recall& in, Recall& out) {
  out.bucket.budget = in.budget();
  out.bucket.key = validate_length(in.key(), kMaxKeyBytes, "recall.key");
  out.reset = in.reset();
  out.release_all = in.release_all();
}

void read_receipt(const pb::Receipt& in, Receipt& out) {
  out = {{in.id().source(), in.id().sequence()},
         Time(to_time_since_epoch(in.recorded_at(), "receipt.recorded_at")),
         to_tokens(in.unrecorded_tokens(), "receipt.unrecorded_tokens", kMaxSpent)};
}

LimitSpec read_limit_spec(const pb::LimitSpec& in) {
  LimitSpec out{.limit = to_tokens(in.limit(), "limit_spec.limit"), .unlimited = in.unlimited()};
  if (in.has_burst()) out.burst = to_tokens(in.burst(), "limit_spec.burst");
  if (in.period() == 0) return out;
  out.period = {to_duration(in.period(), "limit_spec.period", kMaxPeriod), in.monthly(),
                validate_length(in.period_text(), kMaxNameBytes, "limit_spec.period_text")};
  require_in_range(out.period->length >= std::chrono::milliseconds(1) && is_utf8(out.period->text),
                   "limit_spec.period");
  return out;
}

void read_catalog_delta(const pb::CatalogDelta& in, CatalogDelta& out) {
  validate_name(in.name());
  if (in.key().empty()) {
    BudgetDelta& delta = out.emplace<BudgetDelta>(in.name(), in.id(), in.generation());
    if (in.json().empty()) return;
    delta.budget = std::make_shared<const Budget>(parse_budget_json(in.name(), in.json()));
  } else {
    OverrideDelta& delta = out.emplace<OverrideDelta>(
        in.name(), validate_length(in.key(), kMaxKeyBytes, "catalog_delta.key"));
    if (in.has_limit_spec()) delta.limit_spec = read_limit_spec(in.limit_spec());
  }
}

void read_shard_range(const pb::ShardRange& in, ShardRange& out) {
  require_in_range(in.first() < kShardCount && in.count() <= kShardCount - in.first(), "shards");
  out = {in.first(), in.count(), in.epoch()};
}

ShardMap read_shard_map(const pb::ShardMap& in) {
  ShardMap out;
  read_repeated(in.shards(), out.shards, kShardCount, "shard_map.shards", read_shard_range);
  read_repeated(in.coordinator_urls(), out.coordinator_urls, kMaxCoordinators,
                "shard_map.coordinator_urls", [](const std::string& url, std::string& copy) {
                  copy = validate_length(url, kMaxUrlBytes, "shard_map.coordinator_urls");
                });
  return out;
}

HelloAck read_hello_ack(const pb::HelloAck& in) {
  HelloAck out{.last_sequence = in.last_sequence(),
               .replaces_catalog = in.replaces_catalog(),
               .store_id = in.store_id()};
  out.sends_receipts = in.sends_receipts();
  read_repeated(in.shards(), out.shards, kShardCount, "hello_ack.shards", read_shard_range);
  return out;
}

}  // namespace

void read(const pb::Adjustment& in, Adjustment& out) {
  out.id = {in.id().source(), in.id().sequence()};
  out.previous_sequence = in.previous_sequence();
  read_amounts(in, out);
}

void read(const pb::AgentFrame& in, AgentFrame& out) {
  if (in.has_hello() && in.hello().protocol_version() != kProtocolVersion) {
    out = {.hello = Hello{.protocol_version = in.hello().protocol_version(),
                          .name = in.hello().name().substr(0, kMaxNameBytes),
                          .version = in.hello().version().substr(0, kMaxNameBytes)}};
    return;
  }
  out.hello = in.has_hello() ? std::optional(read_hello(in.hello())) : std::nullopt;
  out.sequence = in.sequence();
  out.epoch = in.epoch();
  read_repeated(in.reports(), out.reports, kMaxRepeatedItems, "reports", read_report);
  read_repeated(in.counter_deltas(), out.counter_deltas, kMaxRepeatedItems, "counter_deltas",
                read_counter_delta);
  out.synced = in.synced();
  out.shutting_down = in.shutting_down();
  read_repeated(in.watermarks(), out.watermarks, kMaxWatermarks, "watermarks",
                [](const pb::AdjustmentId& item, AdjustmentId& id) {
                  id = {item.source(), item.sequence()};
                });
}

void read(const pb::CoordinatorFrame& in, CoordinatorFrame& out) {
  out.error.assign(in.error(), 0, kMaxErrorBytes);
  if (in.has_hello_ack() && in.hello_ack().protocol_version() != kProtocolVersion) {
    out = {.error = out.error,
           .hello_ack = HelloAck{.protocol_version = in.hello_ack().protocol_version()}};
    return;
  }
  out.hello_ack = in.has_hello_ack() ? std::optional(read_hello_ack(in.hello_ack())) : std::nullopt;
  out.acknowledged_sequence = in.acknowledged_sequence();
  out.wall_time = WallTime(to_time_since_epoch(in.wall_time(), "wall_time"));
  out.fleet_size = in.fleet_size();
  read_repeated(in.catalog_deltas(), out.catalog_deltas, kMaxRepeatedItems, "catalog_deltas",
                read_catalog_delta);
  out.catalog_version = in.catalog_version();
  read_repeated(in.grants(), out.grants, kMaxRepeatedItems, "grants", read_grant);
  read_repeated(in.recalls(), out.recalls, kMaxRepeatedItems, "recalls", read_recall);
  read_repeated(in.receipts(), out.receipts, kMaxRepeatedItems, "receipts", read_receipt);
  out.shard_map = in.has_shard_map() ? std::optional(read_shard_map(in.shard_map())) : std::nullopt;
  out.mismatched_store_id = in.mismatched_store_id();
}

}  // namespace allot::wire
