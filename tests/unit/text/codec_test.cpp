#include "common/wire/codec.h"

#include <gmock/gmock.h>

#include <cmath>

#include "common/budget/serialization.h"
#include "common/meter/meter.h"

namespace allot {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;

constexpr ScaledTokens kMaxScaledTokens(static_cast<__int128>(1) << 116);

BucketReport make_full_report() {
  return {
      .type = BucketReport::Type::kReleaseWithRequestInFlight,
      .bucket = {7, "\xff\0key"s},
      .shard = 63,
      .generation = 8,
      .correlation_id = 9,
      .tier = "pro",
      .leased_capacity = kMaxTokens,
      .unspent_tokens = Tokens(10),
      .rate = kFullRate,
      .released_tokens = kMaxScaledTokens - ScaledTokens(1),
      .recalled = true,
      .unleased_permits = kMaxSpent,
      .ticket_ttl = kMaxTicketTtl,
      .demand = 1.5,
      .typical_cost = 2.5,
      .token_requests = {{Tokens(1), Tokens(2), TokenRequest::Mode::kPeek}, {Tokens(3)}},
      .expects_refunds = true,
      .adjustments = {{{13, 14}, 15, "tier", Tokens(11), Tokens(12), {{Tokens(4), Time(-5s)}}}}};
}

Grant make_full_grant() {
  const Limit limit{Kind::kFixedWindow,
                    true,
                    true,
                    Tokens(1),
                    Tokens(2),
                    kMaxPeriod,
                    load_time_zone("Asia/Kolkata")};
  return {.correlation_id = 1,
          .status = Grant::Status::kOverloaded,
          .retry_delays = {0s, kForever, 3s},
          .coordinator_time = Time(4s),
          .remaining = Tokens(5),
          .min_pool_tokens = Tokens(6),
          .time_to_full = kForever,
          .exhaustion = ExhaustionNotice{Tokens(7), 8s, Tokens(9), kForever},
          .lease = Lease{limit,
                         {Tokens(10), kMaxScaledTokens, RateFraction(11)},
                         12s,
                         Tokens(13),
                         Tokens(14),
                         RateFraction(15),
                         RateFraction(16),
                         17s}};
}

class CodecTest : public testing::Test {
 protected:
  // Decodes into the previous frame, as the programs do, so that stale fields are detected.
  const AgentFrame& round_trip(const AgentFrame& frame) {
    codec_.decode(codec_.encode(frame), agent_frame_);
    return agent_frame_;
  }
  const CoordinatorFrame& round_trip(const CoordinatorFrame& frame) {
    codec_.decode(codec_.encode(frame), coordinator_frame_);
    return coordinator_frame_;
  }
  void expect_rejection(const auto& frame, const std::string& field) {
    EXPECT_THAT([&] { round_trip(frame); },
                testing::ThrowsMessage<InvalidFrameError>(testing::HasSubstr(field)));
  }

  Codec codec_;
  AgentFrame agent_frame_;
  CoordinatorFrame coordinator_frame_;
};

TEST_F(CodecTest, AgentFramesRoundTripWithoutStaleFields) {
  const AgentFrame full{
      1,
      ~0ULL,
      Hello{kProtocolVersion, 2, 3, "a", "b", 4, true, {~0ULL, true, kForever}, true},
      {make_full_report(), {}},
      {},
      true,
      true,
      {{5, 6}}};
  const AgentFrame minimal{.reports = {BucketReport()}};
  for (const AgentFrame& frame : {full, minimal, full, AgentFrame()})
    EXPECT_EQ(round_trip(frame), frame);
}

TEST_F(CodecTest, CoordinatorFramesRoundTripWithoutStaleFields) {
  const auto tie_fields = [](const CoordinatorFrame& frame) {
    return std::tie(frame.error, frame.hello_ack, frame.acknowledged_sequence, frame.wall_time,
                    frame.fleet_size, frame.catalog_version, frame.grants, frame.recalls,
                    frame.shard_map, frame.receipts, frame.mismatched_store_id);
  };
  const CoordinatorFrame full{"bye",
                              HelloAck{kProtocolVersion, {{1, 63, 2}}, 3, true, 9},
                              4,
                              WallTime(5s),
                              6,
                              {},
                              7,
                              {make_full_grant()},
                              {{{8, "k"}, true}},
                              ShardMap{{{2, 3, 4}}, {"http://a:1", "http://b:2"}},
                              {{{9, 10}, Time(11s), Tokens(12)}},
                              10};
  const CoordinatorFrame minimal{.grants = {Grant()}, .recalls = {Recall()}};
  for (const CoordinatorFrame& frame : {full, minimal, CoordinatorFrame()})
    EXPECT_TRUE(tie_fields(round_trip(frame)) == tie_fields(frame));
}

TEST_F(CodecTest, CatalogDeltasRoundTrip) {
  const auto budget =
      std::make_shared<Budget>(parse_budget_json("a", R"({"limit":3,"per":"day"})"));
  const LimitSpec limit_spec{.limit = Tokens(4), .burst = Tokens(5)};
  const auto& deltas =
      round_trip(
          CoordinatorFrame{.catalog_deltas = {BudgetDelta{"a", 1, 2, budget}, BudgetDelta{"b"},
                                              OverrideDelta{"a", "\xff", limit_spec},
                                              OverrideDelta{"a", "k"}}})
          .catalog_deltas;
  const auto& put = std::get<BudgetDelta>(deltas.at(0));
  EXPECT_EQ(std::tie(put.name, put.id, put.generation, *put.budget),
            std::tuple("a", 1U, 2U, *budget));
  EXPECT_EQ(std::get<BudgetDelta>(deltas.at(1)).budget, nullptr);
  EXPECT_EQ(std::get<OverrideDelta>(deltas.at(2)).key, "\xff");
  EXPECT_EQ(std::get<OverrideDelta>(deltas.at(2)).limit_spec, limit_spec);
  EXPECT_EQ(std::get<OverrideDelta>(deltas.at(3)).limit_spec, std::nullopt);
  expect_rejection(CoordinatorFrame{.catalog_deltas = {BudgetDelta{"other", 1, 2, budget}}},
                   "name");
}

TEST_F(CodecTest, RejectsOutOfRangeReports) {
  const std::vector<std::pair<BucketReport, std::string>> cases{
      {{.type = static_cast<BucketReport::Type>(3)}, "type"},
      {{.bucket = {1, std::string(kMaxKeyBytes + 1, 'k')}}, "key"},
      {{.shard = 64}, "shard"},
      {{.tier = std::string(kMaxNameBytes + 1, 't')}, "tier"},
      {{.leased_capacity = Tokens(-1)}, "leased_capacity"},
      {{.unspent_tokens = kMaxTokens + Tokens(1)}, "unspent"},
      {{.rate = kFullRate + RateFraction(1)}, "rate"},
      {{.released_tokens = ScaledTokens(-1)}, "released_tokens"},
      {{.released_tokens = kMaxScaledTokens + ScaledTokens(1)}, "released_tokens"},
      {{.ticket_ttl = kForever}, "ticket_ttl"},
      {{.ticket_ttl = kMaxTicketTtl + 1us}, "ticket_ttl"},
      {{.demand = NAN}, "demand"},
      {{.demand = 1}, "typical_cost"},
      {{.typical_cost = INFINITY}, "typical_cost"},
      {{.token_requests = {TokenRequest()}}, "cost"},
      {{.token_requests =
            decltype(BucketReport::token_requests)(kMaxTokenRequests + 1, {Tokens(1)})},
       "token_requests"},
      {{.adjustments = std::vector<Adjustment>(kMaxAdjustments + 1)}, "adjustments"},
      {{.adjustments = {{.refunds = std::vector<Refund>(kMaxRefunds + 1)}}}, "refunds"},
      {{.adjustments = {{.refunds = {{Tokens(1), kNever}}}}}, "spent_at"},
      {{.adjustments = {{.charge = kMaxSpent + Tokens(1)}}}, "charge"},
  };
  for (const auto& [report, field] : cases)
    expect_rejection(AgentFrame{.reports = {report}}, field);
}

TEST_F(CodecTest, RejectsOutOfRangeGrants) {
  const std::vector<std::pair<Grant, std::string>> cases{
      {{.retry_delays = {-2us}}, "retry_delays"},
      {{.remaining = Tokens(-1)}, "remaining"},
      {{.time_to_full = std::chrono::years(20'001)}, "time_to_full"},
      {{.exhaustion = ExhaustionNotice{.duration = kForever}}, "exhaustion.duration"},
      {{.lease = Lease{.duration = kForever}}, "lease.duration"},
      {{.lease = Lease{.limit = {.period = 999us}}}, "per"},
      {{.lease = Lease{.limit = {.period = kMaxPeriod + 1us}}}, "per"},
  };
  for (const auto& [grant, field] : cases)
    expect_rejection(CoordinatorFrame{.grants = {grant}}, field);
}

TEST_F(CodecTest, RejectsMalformedBytes) {
  EXPECT_THROW(codec_.decode("\xff\xff", agent_frame_), InvalidFrameError);
  EXPECT_THROW(codec_.decode("\x42\x7f", coordinator_frame_), InvalidFrameError);
}

TEST_F(CodecTest, OtherProtocolVersionDecodesDespiteInvalidFields) {
  const Hello hello{.protocol_version = 9, .name = "new"};
  EXPECT_EQ(round_trip(AgentFrame{.hello = hello, .reports = {{.shard = 999}}}),
            AgentFrame{.hello = hello});
  const CoordinatorFrame& reply =
      round_trip(CoordinatorFrame{"too old", HelloAck{9, {{.count = 999}}}});
  EXPECT_EQ(reply.error, "too old");
  EXPECT_EQ(reply.hello_ack, HelloAck{9});
}

}  // namespace
}  // namespace allot
