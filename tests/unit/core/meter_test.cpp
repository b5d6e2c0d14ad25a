#include "common/meter/meter.h"

#include <absl/time/civil_time.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <random>

#include "common/wire/shard.h"
#include "coordinator/core/bucket/idle_bucket_table.h"
#include "coordinator/core/bucket/token_pool.h"

namespace allot {
namespace {

using namespace std::chrono_literals;
using coordinator::AgentLease;
using coordinator::TokenPool;

constexpr Time kStart{1000h};

Limit make_limit(Kind kind, std::int64_t tokens, Duration per, std::int64_t capacity = -1) {
  return {.kind = kind,
          .tokens = Tokens(tokens),
          .capacity = Tokens(capacity < 0 ? tokens : capacity),
          .period = per};
}

// A pool without leases is a plain limiter.
struct Limiter {
  explicit Limiter(const Limit& limit)
      : pool(limit, Meter::get(limit).make_state(limit, {kStart})) {
    advance_to(0s);
  }
  std::int64_t advance_to(Duration since_start) {
    pool.advance_time({kStart + since_start});
    return pool.get_available_tokens().count();
  }
  void spend(std::int64_t tokens) { pool.spend(Tokens(tokens)); }
  void refund(std::int64_t tokens, Duration spent_at) {
    pool.refund({Tokens(tokens), kStart + spent_at});
  }
  TokenPool pool;
};

TEST(TokenBucket, RefillsOneAYearToTheMicrosecond) {
  Limiter bucket(make_limit(Kind::kTokenBucket, 1, kMaxPeriod));
  bucket.spend(1);
  EXPECT_EQ(bucket.pool.compute_refill_time(Tokens(1), {}), kMaxPeriod);
  EXPECT_EQ(bucket.advance_to(kMaxPeriod - 1us), 0);
  EXPECT_EQ(bucket.advance_to(kMaxPeriod), 1);
}

TEST(TokenBucket, MaxRateDoesNotOverflowAfterLongIdleTime) {
  Limiter bucket(make_limit(Kind::kTokenBucket, kMaxTokens.count(), 1ms));
  bucket.spend(kMaxTokens.count());
  EXPECT_EQ(bucket.advance_to(1us), kMaxTokens.count() / 1000);
  EXPECT_EQ(bucket.advance_to(std::chrono::years(1000)), kMaxTokens.count());
}

TEST(TokenBucket, ZeroRateNeverRefills) {
  Limiter bucket(make_limit(Kind::kTokenBucket, 0, 1s, 1));
  bucket.spend(1);
  EXPECT_EQ(bucket.advance_to(1000h), 0);
  EXPECT_EQ(bucket.pool.compute_refill_time(Tokens(1), {}), kForever);
}

TEST(TokenBucket, TimeThatRunsBackwardsAddsNothing) {
  Limiter bucket(make_limit(Kind::kTokenBucket, 10, 1s));
  bucket.advance_to(10s);
  bucket.spend(10);
  EXPECT_EQ(bucket.advance_to(5s), 0);
  EXPECT_EQ(bucket.advance_to(10s), 0);
}

TEST(TokenBucket, RefundExcludesRefilledTokens) {
  Limiter bucket(make_limit(Kind::kTokenBucket, 10, 1s, 100));
  bucket.pool.enable_refund_history();
  bucket.spend(60);
  EXPECT_EQ(bucket.advance_to(4s), 80);
  bucket.spend(80);
  bucket.refund(60, 0s);
  EXPECT_EQ(bucket.advance_to(4s), 20);
}

TEST(TokenBucket, RefundIsFullIfBucketStayedLow) {
  Limiter bucket(make_limit(Kind::kTokenBucket, 10, 1s, 100));
  bucket.pool.enable_refund_history();
  bucket.spend(100);
  for (int second = 1; second <= 60; ++second) bucket.spend(bucket.advance_to(1s * second));
  bucket.refund(50, 0s);
  EXPECT_EQ(bucket.advance_to(60s), 50);
}

RC_GTEST_PROP(TokenBucket, RefillIsIndependentOfTimeSteps, ()) {
  const auto tokens = *rc::gen::inRange<std::int64_t>(1, kMaxTokens.count());
  const Duration per = 1ms * *rc::gen::inRange<std::int64_t>(1, kMaxPeriod / 1ms);
  Limiter bucket(make_limit(Kind::kTokenBucket, tokens, per, kMaxTokens.count()));
  bucket.spend(kMaxTokens.count());
  Duration total{};
  for (const auto step : *rc::gen::container<std::vector<std::int64_t>>(
           rc::gen::inRange<std::int64_t>(0, per.count()))) {
    bucket.advance_to(total += Duration(step));
  }
  const __int128 exact = static_cast<__int128>(tokens) * total.count() / per.count();
  RC_ASSERT(bucket.advance_to(total) ==
            static_cast<std::int64_t>(std::min<__int128>(exact, kMaxTokens.count())));
}

RC_GTEST_PROP(EveryKind, RefillTimeIsExact, ()) {
  const auto kind = static_cast<Kind>(*rc::gen::inRange(0, 4));
  Limiter limiter(
      make_limit(kind, *rc::gen::inRange(1, 1000), 1ms * *rc::gen::inRange(1, 100'000)));
  Duration now{};
  for (const int step : *rc::gen::container<std::vector<int>>(rc::gen::inRange(0, 1'000'000))) {
    limiter.advance_to(now += Duration(step));
    limiter.spend(step % 50);
  }
  const std::int64_t requested =
      *rc::gen::inRange<std::int64_t>(1, limiter.pool.get_limit().capacity.count() + 1);
  const Duration wait = limiter.pool.compute_refill_time(Tokens(requested), {});
  if (wait > 0s) RC_ASSERT(limiter.advance_to(now + wait - 1us) < requested);
  RC_ASSERT(limiter.advance_to(now + wait) >= requested);
}

// For any reports, valid or not.
RC_GTEST_PROP(TokenPool, ConservesCapacityAndRate, ()) {
  const std::int64_t burst = *rc::gen::inRange(1, 1000);
  Limiter limiter(make_limit(Kind::kTokenBucket, 7, 1s, burst));
  TokenPool& pool = limiter.pool;
  const auto generate_tokens = [&] {
    return Tokens(*rc::gen::inRange<std::int64_t>(0, burst + 1));
  };
  const auto generate_fraction = [] {
    return RateFraction(*rc::gen::inRange<std::int64_t>(0, kFullRate.count()));
  };
  for (int step = *rc::gen::inRange(1, 100); step > 0; --step) {
    const AgentLease& lease = pool.get_or_add_lease(*rc::gen::inRange(1, 4));
    switch (*rc::gen::inRange(0, 3)) {
      case 0:
        pool.grow_lease(lease,
                        {.rate = generate_fraction(),
                         .tokens = generate_tokens(),
                         .unfilled_capacity = generate_tokens()},
                        {});
        break;
      case 1:
        pool.reclaim_released(lease,
                              {.leased_capacity = generate_tokens(),
                               .rate = generate_fraction(),
                               .released_tokens = kCanonicalScale.to_scaled(generate_tokens())});
        break;
      default:
        pool.expire_lease(lease);
    }
    Tokens leased_capacity;
    RateFraction rate;
    for (const auto& [agent, each] : pool.get_leases()) {
      leased_capacity += each.capacity;
      rate += each.rate;
    }
    RC_ASSERT(leased_capacity.count() == pool.get_leased_capacity().count());
    RC_ASSERT(rate.count() == pool.get_leased_rate().count());
    RC_ASSERT(rate.count() <= kFullRate.count());
    RC_ASSERT(pool.get_available_tokens().count() >= 0);
    RC_ASSERT((pool.get_available_tokens() + leased_capacity).count() <= burst);
  }
}

RC_GTEST_PROP(IdleBucketTable, MatchesReferenceMap, ()) {
  coordinator::IdleBucketTable table(1);
  std::map<BucketId, coordinator::IdleBucket> model;
  const auto generate_number = [] { return *rc::gen::nonNegative<std::int64_t>(); };
  for (int step = *rc::gen::inRange(1, 600); step > 0; --step) {
    const BucketId id{*rc::gen::inRange<BudgetId>(1, 40),
                      std::string(*rc::gen::inRange(0, 40), 'k')};
    if (step % 3 == 0) {
      table.erase(id.budget % kShardCount, id);
      model.erase(id);
      continue;
    }
    model[id] = {
        {ScaledTokens(generate_number()) * generate_number(), Time(Duration(generate_number())),
         std::vector<SpendSample>(step % 4, {kStart, Tokens(step)})},
        id.budget + step,
        static_cast<TierId>(step),
        step % 2 == 0};
    table.put(id.budget % kShardCount, id, model[id]);
  }
  RC_ASSERT(table.size() == model.size());
  for (const auto& [id, idle_bucket] : model)
    RC_ASSERT((table.find(id.budget % kShardCount, id) == idle_bucket));
}

// Enough buckets in one shard for its partitions to grow, fill with tombstones and shrink.
TEST(IdleBucketTable, KeepsItsBucketsThroughChurnAndSweeps) {
  using coordinator::IdleBucketTable;
  IdleBucketTable table(1);
  std::map<BucketId, Generation> model;
  std::mt19937 random;
  const auto sweep_odd = [](coordinator::PackedBucket::IdView,
                            coordinator::IdleBucket& idle_bucket) {
    return idle_bucket.generation % 2 == 1 ? IdleBucketTable::SweepAction::kErase
                                           : IdleBucketTable::SweepAction::kKeep;
  };
  for (Generation step = 1; step <= 200'000; ++step) {
    const BucketId id{1, std::to_string(random() % 10'000)};
    const auto found = table.find(0, id);
    ASSERT_EQ(found ? found->generation : 0, model.contains(id) ? model[id] : 0) << step;
    if (random() % 3 == 0) {
      table.erase(0, id);
      model.erase(id);
    } else {
      table.put(0, id, {.generation = model[id] = step});
    }
    if (step % 50'000 != 0) continue;
    for (std::size_t n = 0; n < IdleBucketTable::kPartitionCount; ++n)
      table.sweep_partition(n, [](auto) {}, sweep_odd);
    std::erase_if(model, [](const auto& each) { return each.second % 2 == 1; });
    ASSERT_EQ(table.size(), model.size());
  }
}

TEST(SlidingWindow, PreviousPeriodDecaysLinearly) {
  Limiter window(make_limit(Kind::kSlidingWindow, 100, 10s));
  window.spend(100);
  EXPECT_EQ(window.advance_to(10s), 0);
  EXPECT_EQ(window.advance_to(12500ms), 25);
  EXPECT_EQ(window.advance_to(20s), 100);
}

TEST(SlidingWindow, KeepsPeriodAlignmentOfPreviousOwner) {
  const Limit limit = make_limit(Kind::kSlidingWindow, 100, 10s);
  Limiter window(limit);
  window.pool =
      TokenPool(limit, {.reference_time = kStart, .spend_samples = {{kStart - 15s, Tokens(100)}}});
  ASSERT_EQ(window.advance_to(0s), 50);
  window.spend(50);
  EXPECT_EQ(window.advance_to(5s), 50);
  EXPECT_EQ(window.advance_to(7s), 60);
}

TEST(SlidingLog, CountsEachCheckForExactlyOnePeriod) {
  Limiter log(make_limit(Kind::kSlidingLog, 5, 15min));
  log.spend(2);
  log.advance_to(1min);
  log.spend(3);
  EXPECT_EQ(log.advance_to(15min - 1us), 0);
  EXPECT_EQ(log.advance_to(15min), 2);
  EXPECT_EQ(log.advance_to(16min), 5);
}

TEST(SlidingLog, MemoryIsBoundedAndSamplesNeverExpireEarly) {
  Limiter log(make_limit(Kind::kSlidingLog, 1'000'000, 100s));
  for (int n = 0; n < 100'000; ++n) {
    log.advance_to(1ms * n);
    log.spend(1);
  }
  EXPECT_LE(log.pool.get_meter_state().spend_samples.size(), 520U);
  EXPECT_LE(log.advance_to(150s), 1'000'000 - 49'999);
  EXPECT_GE(log.advance_to(150s), 1'000'000 - 50'500);
}

TEST(FixedWindow, BackwardWallClockStepAddsNoTokens) {
  Limiter window(make_limit(Kind::kFixedWindow, 5, 1min));
  window.spend(5);
  window.pool.advance_time({kStart + 1s, -1h});
  EXPECT_EQ(window.pool.get_available_tokens(), Tokens());
}

TEST(FixedWindow, RefundFromPreviousWindowAddsNoTokens) {
  Limiter window(make_limit(Kind::kFixedWindow, 5, 1min));
  window.spend(5);
  EXPECT_EQ(window.advance_to(1min), 5);
  window.spend(5);
  window.refund(5, 59s);
  EXPECT_EQ(window.advance_to(1min), 0);
}

struct CalendarCase {
  const char* zone;
  Duration per;  // 0 for a month.
  const char* time;
  const char* begin;
  const char* end;
};

WallTime parse_wall_time(const char* text) {
  absl::Time time;
  EXPECT_TRUE(absl::ParseTime(absl::RFC3339_full, text, &time, nullptr)) << text;
  return WallTime(Duration(absl::ToUnixMicros(time)));
}

TEST(Calendar, WindowsFollowLocalTime) {
  const std::vector<CalendarCase> cases{
      {"UTC", 0s, "2028-02-29T23:59:59Z", "2028-02-01T00:00:00Z", "2028-03-01T00:00:00Z"},
      {"Asia/Kolkata", 0s, "2027-12-31T19:00:00Z", "2028-01-01T00:00:00+05:30",
       "2028-02-01T00:00:00+05:30"},
      {"Asia/Kolkata", 1h, "2027-01-01T00:00:00Z", "2027-01-01T05:00:00+05:30",
       "2027-01-01T06:00:00+05:30"},
      {"UTC", 168h, "2027-01-03T12:00:00Z", "2026-12-28T00:00:00Z", "2027-01-04T00:00:00Z"},
      // Days of 23 and 25 hours, also after 2037.
      {"America/New_York", 24h, "2027-03-14T12:00:00Z", "2027-03-14T00:00:00-05:00",
       "2027-03-15T00:00:00-04:00"},
      {"Europe/Berlin", 24h, "2040-10-28T12:00:00Z", "2040-10-28T00:00:00+02:00",
       "2040-10-29T00:00:00+01:00"},
      // The hour that happens twice is two windows, and a day may have no midnight.
      {"America/New_York", 1h, "2027-11-07T01:30:00-05:00", "2027-11-07T01:00:00-05:00",
       "2027-11-07T02:00:00-05:00"},
      {"America/Santiago", 24h, "2022-09-11T12:00:00Z", "2022-09-11T01:00:00-03:00",
       "2022-09-12T00:00:00-03:00"},
  };
  for (const CalendarCase& c : cases) {
    Limit limit{
        .kind = Kind::kFixedWindow, .monthly = c.per == 0s, .period = c.per == 0s ? 744h : c.per};
    ASSERT_TRUE(absl::LoadTimeZone(c.zone, &limit.time_zone));
    const Window window = compute_window(limit, parse_wall_time(c.time));
    EXPECT_EQ(window.begin, parse_wall_time(c.begin)) << c.zone << " " << c.time;
    EXPECT_EQ(window.end, parse_wall_time(c.end)) << c.zone << " " << c.time;
  }
}

// Agents and coordinators of different releases must agree.
TEST(Shard, HashIsXxh3) { EXPECT_EQ(hash_bytes("", 0), 0x2D06800538D394C2U); }

}  // namespace
}  // namespace allot
