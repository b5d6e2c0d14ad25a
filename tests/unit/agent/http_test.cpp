#include <gmock/gmock.h>

#include <map>

#include "agent/frontend/http/gate_handler.h"
#include "agent/frontend/http/request_reader.h"
#include "agent/frontend/http/responses.h"
#include "agent/frontend/shared/rate_limit_headers.h"
#include "common/budget/serialization.h"

namespace allot::agent::api {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

auto to_tuple(const CheckItem& item) {
  return std::tuple(item.budget, item.key, item.tier, item.cost.count(),
                    item.min_remaining.count());
}

std::string make_multi_check_body(std::size_t count) {
  std::string body = R"({"checks":[{"budget":"b"})";
  for (std::size_t n = 1; n < count; ++n) body += R"(,{"budget":"b"})";
  return body + "]}";
}

TEST(RequestReader, QueryAndJsonAreEquivalent) {
  RequestReader reader;
  for (const auto& [query, body] :
       {std::pair<std::string_view, std::string_view>{
            "budget=api&key=a+%C3%A9%26&tier=pro&cost=3&keep=4&reserve=true&hold_ms=5&wait_ms=6",
            ""},
        {"",
         "\xEF\xBB\xBF"
         R"({"budget":"api","k\u0065y":"a \u00e9&","tier":"pro","cost":3,"keep":4,"peek":false,)"
         "\r\n\"reserve\":true,\"hold_ms\":5,\"wait_ms\":6}\r\n"}}) {
    const auto check = reader.read_check(query, body);
    ASSERT_TRUE(check) << reader.get_error();
    ASSERT_EQ(check->items.size(), 1);
    EXPECT_EQ(to_tuple(check->items[0]), std::tuple("api", "a é&", "pro", 3, 4));
    EXPECT_EQ(std::tuple(check->peek, check->reserve, check->ticket_ttl, check->max_wait),
              std::tuple(false, true, 5ms, 6ms));
  }
  const auto simple = reader.read_check("budget=b", "");
  EXPECT_EQ(to_tuple(simple->items[0]), std::tuple("b", "", "", 1, 0));
  EXPECT_EQ(std::tuple(simple->reserve, simple->ticket_ttl, simple->max_wait),
            std::tuple(false, kDefaultTicketTtl, 0ms));
}

TEST(RequestReader, NumbersAreReadExactly) {
  RequestReader reader;
  const auto parse_cost = [&](const std::string& text) {
    const auto check = reader.read_check("", R"({"budget":"b","cost":)" + text + "}");
    return check ? check->items[0].cost.count() : -1;
  };
  EXPECT_EQ(parse_cost("1e3"), 1000);
  EXPECT_EQ(parse_cost("5.0"), 5);
  EXPECT_EQ(parse_cost("2500E-2"), 25);
  EXPECT_EQ(parse_cost("1000000000000000"), kMaxTokens.count());
  for (const char* bad : {"0", "-1", "1.5", "1.0000000000000000001", "1000000000000001", "1e999",
                          "18446744073709551617", "true", "null", "\"5\"", "[1]", "{}"}) {
    EXPECT_EQ(parse_cost(bad), -1) << bad;
    EXPECT_THAT(reader.get_error(), HasSubstr("'cost'")) << bad;
  }
}

TEST(RequestReader, ItemsInheritTierAndKeepFromRequest) {
  RequestReader reader;
  const auto check = reader.read_check(
      "", R"({"checks":[{"budget":"a","key":"k"},{"budget":"b","cost":3,"tier":"","keep":0}],)"
          R"("tier":"pro","keep":9})");
  ASSERT_TRUE(check) << reader.get_error();
  EXPECT_EQ(to_tuple(check->items[0]), std::tuple("a", "k", "pro", 1, 9));
  EXPECT_EQ(to_tuple(check->items[1]), std::tuple("b", "", "", 3, 0));
  EXPECT_EQ(reader.read_check("", make_multi_check_body(kMaxCheckItems))->items.size(),
            kMaxCheckItems);
}

TEST(RequestReader, InvalidChecksNameTheirCause) {
  const std::vector<std::array<std::string, 3>> cases{
      {"", "", "'budget' is required"},
      {"budget=", "", "'budget'"},
      {"budget=b&cots=1", "", "'cots' is not a field"},
      {"budget=b&key=a&key=a", "", "'key' is given more than once"},
      {"budget=b&key=100%", "", "'key' has a malformed"},
      {"budget=b&key=" + std::string(kMaxKeyBytes + 1, 'k'), "", "'key'"},
      {"budget=b&peek=perhaps", "", "'peek'"},
      {"budget=b&peek=1&reserve=1", "", "'reserve'"},
      {"budget=b&peek=1&wait_ms=1", "", "'wait_ms'"},
      {"budget=b&wait_ms=60001", "", "'wait_ms'"},
      {"budget=b&hold_ms=0", "", "'hold_ms'"},
      {"checks=b", "", "'checks' must be an array"},
      {"cost=2", R"({"budget":"b"})", "not both"},
      {"", R"({"budget":"b","budget":"b"})", "'budget' is given more than once"},
      {"", R"({"budget":"b","key":7})", "'key' must be a string"},
      {"", R"({"budget":"b","id":"x"})", "'id' is not a field"},
      {"", R"({"budget":"b")", "not valid JSON"},
      {"", R"({"budget":"b"} {})", "not valid JSON"},
      {"", "{\"budget\":\"\xff\"}", "not valid JSON"},
      {"", std::string(30'000, '['), "must be a JSON object"},
      {"", R"({"checks":[]})", "'checks' is empty"},
      {"", R"({"checks":["b"]})", "only objects"},
      {"", R"({"checks":[{"budget":"b"},{}]})", "'checks[1].budget' is required"},
      {"", R"({"checks":[{"budget":"b","peek":true}]})", "'checks[0].peek'"},
      {"", R"({"checks":[{"checks":[]}]})", "'checks[0].checks'"},
      {"", R"({"checks":[{"budget":"b"}],"cost":2})", "in its entries"},
      {"", make_multi_check_body(kMaxCheckItems + 1), "at most 16"}};
  RequestReader reader;
  for (const auto& [query, body, expected_error] : cases) {
    EXPECT_FALSE(reader.read_check(query, body)) << query << body;
    EXPECT_THAT(reader.get_error(), HasSubstr(expected_error));
    EXPECT_TRUE(reader.read_check("", R"({"budget":"b"})")) << "after " << query << body;
  }
}

TEST(RequestReader, ReadsSettlementsAndCharges) {
  RequestReader reader;
  EXPECT_TRUE(reader.read_settle("", R"({"ticket":"t"})")->costs.empty());
  EXPECT_EQ(reader.read_settle("ticket=t&cost=0", "")->costs.size(), 1);
  const auto settlement = reader.read_settle("", R"({"costs":{"rpm":0,"tpm":5200},"ticket":"t"})");
  EXPECT_EQ(std::tuple(settlement->ticket, settlement->costs[1].budget,
                       settlement->costs[1].cost.count()),
            std::tuple("t", "tpm", 5200));
  for (const auto& [body, expected_error] : std::map<std::string, std::string>{
           {R"({"cost":1})", "'ticket'"},
           {R"({"ticket":"t","cost":1,"costs":{}})", "not both"},
           {R"({"ticket":"t","costs":{"a":1,"a":1}})", "'costs.a' is given more"},
           {R"({"ticket":"t","costs":{"a":{}}})", "'costs.a' must be"},
           {R"({"ticket":"t","costs":{"":1}})", "empty"}}) {
    EXPECT_FALSE(reader.read_settle("", body));
    EXPECT_THAT(reader.get_error(), HasSubstr(expected_error));
  }
  const auto charge = reader.read_charge("", R"({"budget":"b","key":"k","cost":7,"id":"x"})");
  EXPECT_EQ(to_tuple(charge->item), std::tuple("b", "k", "", 7, 0));
  EXPECT_EQ(charge->id, "x");
  EXPECT_FALSE(reader.read_charge("budget=b&keep=1", ""));
}

struct RecordingResponder final : http::Responder {
  void send(const http::Reply& reply) override {
    status = reply.status;
    body = reply.body;
    headers.clear();
    for (const auto& [name, value] : reply.headers) headers.emplace(name, value);
  }
  int status = 0;
  std::string body;
  std::map<std::string, std::string> headers;
};

const ItemDecision kAllowedItem{.budget = "api",
                                .limit = Tokens(1000),
                                .period = 1s,
                                .remaining = Tokens(999),
                                .time_until_full = 1ms};
const ItemDecision kDeniedItem{.budget = "org",
                               .reason = DenyReason::kExhausted,
                               .limit = Tokens(10),
                               .period = 1h,
                               .retry_after = 1'000'001us};

TEST(HttpResponses, CheckResponseDescribesPrimaryItemAndRoundsDelayUp) {
  const runtime::TicketSigner signer;
  RecordingResponder reply;
  write_check_response({.allowed = true, .items = {kAllowedItem}}, signer, reply);
  EXPECT_EQ(reply.body, "{\"allowed\":true,\"limit\":1000,\"remaining\":999}\n");
  EXPECT_THAT(reply.headers, ElementsAre(Pair("Cache-Control", "no-store")));

  Decision denial{.degraded = true, .items = {kAllowedItem, kDeniedItem}, .primary_item_index = 1};
  write_check_response(denial, signer, reply);
  EXPECT_EQ(reply.status, 429);
  EXPECT_EQ(reply.body, R"({"allowed":false,"reason":"exhausted","budget":"org","limit":10,)"
                        R"("remaining":0,"degraded":true,"retry_after_ms":1001})"
                        "\n");
  EXPECT_EQ(reply.headers["Retry-After"], "2");

  denial.items[1].retry_after = kForever;
  write_check_response(denial, signer, reply);
  EXPECT_THAT(reply.body, testing::Not(HasSubstr("retry_after_ms")));
  EXPECT_FALSE(reply.headers.contains("Retry-After"));
}

TEST(HttpResponses, GateResponseListsEveryBudgetAndHasRetryAfter) {
  RecordingResponder reply;
  Decision denial{.items = {kAllowedItem, kDeniedItem}, .primary_item_index = 1};
  write_gate_response(denial, reply);
  EXPECT_EQ(std::tuple(reply.status, reply.body), std::tuple(429, ""));
  EXPECT_EQ(reply.headers["RateLimit-Policy"], R"("api";q=1000;w=1, "org";q=10;w=3600)");
  EXPECT_EQ(reply.headers["RateLimit"], R"("api";r=999;t=1, "org";r=0;t=2)");
  denial.items[1].retry_after = kForever;
  write_gate_response(denial, reply);
  EXPECT_EQ(reply.headers["Retry-After"], "3600");
  write_gate_response({.error = CheckError::kOverloaded}, reply);
  EXPECT_EQ(std::tuple(reply.status, reply.headers["Retry-After"]), std::tuple(429, "1"));
}

TEST(HttpResponses, GateResponseListsShadowBudgetsOnlyIfNoneIsEnforced) {
  const ItemDecision shadow{
      .budget = "trial", .shadow = true, .limit = Tokens(5), .period = 1s, .time_until_full = 1s};
  RecordingResponder reply;
  write_gate_response({.allowed = true, .items = {shadow, kAllowedItem}, .primary_item_index = 1},
                      reply);
  EXPECT_EQ(reply.headers["RateLimit-Policy"], R"("api";q=1000;w=1)");
  EXPECT_EQ(reply.headers["RateLimit"], R"("api";r=999;t=1)");
  write_gate_response({.allowed = true, .items = {shadow}}, reply);
  EXPECT_EQ(reply.headers["RateLimit"], R"("trial";r=0;t=1)");
}

TEST(GateHeaders, PolicyHasExactRateForFractionalPeriod) {
  for (const auto& [limit, period, expected] :
       std::vector<std::tuple<Tokens, Duration, std::string>>{
           {Tokens(10), 100ms, "q=100;w=1"},
           {Tokens(10), 300ms, "q=100;w=3"},
           {Tokens(3), 1500ms, "q=4;w=2"},
           {Tokens(1), 2500ms, "q=2;w=5"},
           {Tokens(0), 100ms, "q=0;w=1"},
           {kMaxTokens, 1ms, "q=999999999999999;w=1"}}) {
    RateLimitHeaders headers;
    headers.add_item({.budget = "b", .limit = limit, .period = period});
    EXPECT_EQ(headers.get_policy(), "\"b\";" + expected);
  }
}

TEST(GateHeaders, MonthHasCalendarLength) {
  using namespace std::chrono;
  absl::TimeZone berlin;
  ASSERT_TRUE(absl::LoadTimeZone("Europe/Berlin", &berlin));
  const absl::TimeZone utc = absl::UTCTimeZone();
  const WallTime march = sys_days(2027y / March / 1);
  EXPECT_EQ(get_month_length(utc, march), days(31));
  EXPECT_EQ(get_month_length(utc, march - 1us), days(28));
  EXPECT_EQ(get_month_length(berlin, march - 1us), days(31) - 1h);
  EXPECT_EQ(get_month_length(utc, sys_days(2028y / February / 9)), days(29));

  RateLimitHeaders headers;
  headers.add_item({.budget = "b", .limit = Tokens(5), .period = 1s, .month_zone = utc});
  EXPECT_THAT(std::string(headers.get_policy()),
              testing::MatchesRegex(R"("b";q=5;w=(2419200|2505600|2592000|2678400))"));
}

TEST(GateHeaders, ItemWithoutCountsHasOnlyPolicy) {
  RateLimitHeaders headers;
  headers.add_item({.budget = "b", .limit = Tokens(5), .period = 1s, .has_counts = false});
  headers.add_item({.budget = "full", .limit = Tokens(7), .period = 1s, .remaining = Tokens(7)});
  EXPECT_EQ(headers.get_policy(), R"("b";q=5;w=1, "full";q=7;w=1)");
  EXPECT_EQ(headers.get_state(), R"("full";r=7;t=0)");
}

TEST(HttpResponses, LongestResponsesAreNotTruncated) {
  const std::string name(kMaxNameBytes, 'n');
  const ItemDecision item{
      name,       DenyReason::kOverloaded, false,         true, kMaxTokens, kMaxPeriod,
      kMaxTokens, kForever - 1us,          kForever - 1us};
  Decision decision{.degraded = true, .shadow_denied = true, .ticket = Ticket{}};
  decision.items.assign(kMaxCheckItems, item);
  RecordingResponder reply;
  write_check_response(decision, runtime::TicketSigner(), reply);
  EXPECT_THAT(reply.body, testing::ContainsRegex(R"("ticket":"[0-9a-f]{48}"[}])"));
  write_gate_response(decision, reply);
  const std::string header_item = '"' + name + "\";r=999999999999999;t=9223372036855";
  EXPECT_EQ(reply.headers["RateLimit"].size(), (kMaxCheckItems * (header_item.size() + 2)) - 2);
}

std::string resolve_client_key(const std::string& lines, std::size_t hops = 0,
                               std::string_view header = "") {
  const http::Request request{.header_lines = lines, .peer_ip = "::ffff:203.0.113.9"};
  return std::string(ClientKeyResolver(request, hops).resolve_key(header));
}

TEST(ClientKeys, AddressIsLastUntrustedHop) {
  const auto make_forwarded_header = [](const std::string& list) {
    return "X-Forwarded-For: " + list + "\r\n";
  };
  const std::string chain =
      make_forwarded_header("192.0.2.1 ,192.0.2.2") + "x-forwarded-for: 192.0.2.3,\r\n";
  EXPECT_EQ(resolve_client_key(chain), "192.0.2.3");
  EXPECT_EQ(resolve_client_key(chain, 2), "192.0.2.1");
  EXPECT_EQ(resolve_client_key(chain, 3), "203.0.113.9");
  EXPECT_EQ(resolve_client_key(""), "203.0.113.9");
  EXPECT_EQ(resolve_client_key(make_forwarded_header("192.0.2.1:4711")), "192.0.2.1");
  EXPECT_EQ(resolve_client_key(make_forwarded_header("[::FFFF:c000:201]:80")), "192.0.2.1");
  EXPECT_EQ(resolve_client_key(make_forwarded_header("2001:0DB8:0:7:1:2:3:4")),
            "2001:db8:0:7::/64");
  EXPECT_EQ(resolve_client_key(make_forwarded_header("[fe80::1%eth0]")), "fe80::/64");
  for (const std::string& malformed :
       {std::string("unknown"), std::string("["), std::string(999, '1')}) {
    EXPECT_EQ(resolve_client_key(make_forwarded_header("192.0.2.1, " + malformed)),
              kUnidentifiedKey)
        << malformed;
  }
}

TEST(ClientKeys, MissingOrRepeatedHeaderUsesUnidentifiedKey) {
  const auto make_header = [](std::string_view value) {
    return "x-key: " + std::string(value) + "\r\n";
  };
  EXPECT_EQ(resolve_client_key(make_header("alice"), 0, "X-Key"), "alice");
  EXPECT_NE(resolve_client_key(make_header(kUnidentifiedKey), 0, "X-Key"), kUnidentifiedKey);
  for (const std::string& lines :
       {std::string(), make_header(""), make_header("a") + make_header("a")}) {
    EXPECT_EQ(resolve_client_key(lines, 0, "X-Key"), kUnidentifiedKey);
  }
}

TEST(ClientKeys, EmbeddedIpv4AddressUsesIpv4Key) {
  for (const auto& [address, expected] :
       std::map<std::string, std::string>{{"::ffff:192.0.2.33", "192.0.2.33"},
                                          {"::ffff:0:192.0.2.33", "192.0.2.33"},
                                          {"::192.0.2.33", "192.0.2.33"},
                                          {"64:ff9b::c000:221", "192.0.2.33"},
                                          {"64:ff9b:1:abc::c000:221", "192.0.2.33"},
                                          {"2002:c000:221:7::1", "192.0.2.33"},
                                          {"2001:0:4136:e378:8000:63bf:3fff:fdde", "192.0.2.33"},
                                          {"64:ff9b:1:7:c0:2:2100:0", "64:ff9b:1:7:c0:2:2100:0"},
                                          {"2001:db8::5efe:192.0.2.33", "2001:db8::/64"},
                                          {"2001:db8::ffff:192.0.2.33", "2001:db8::/64"},
                                          {"::1", "::/64"}}) {
    EXPECT_EQ(resolve_client_key("X-Forwarded-For: " + address + "\r\n"), expected) << address;
  }
}

TEST(ClientKeys, OversizedValueIsHashed) {
  const std::string longest(kMaxKeyBytes, 'k');
  const std::string lines = "A: " + longest + "\r\nB: " + longest + "k\r\nC: " + longest + "x\r\n";
  const http::Request request{.header_lines = lines};
  ClientKeyResolver keys(request, 0);
  EXPECT_EQ(keys.resolve_key("A"), longest);
  const std::string_view hashed_key = keys.resolve_key("B");
  for (std::size_t n = 0; n <= kMaxCheckItems; ++n) EXPECT_NE(keys.resolve_key("C"), hashed_key);
  // From b2sum -l 256.
  EXPECT_EQ(hashed_key,
            " blake2b:269b8219874f09ad08e5d0ea468b5203d691105f65b0fce2c912e7298e19de19");
}

TEST(GateReader, ParsesOnlyBudgetNames) {
  Catalog catalog(1);
  for (const auto& [name, json] : std::map<std::string, std::string>{
           {"ip", R"({"limit":1,"per_key":true})"},
           {"a:key", R"({"limit":1,"per_key":true,"key_from":"header:X-Key"})"},
           {"jobs", R"({"limit":1,"kind":"concurrency"})"}}) {
    catalog.apply_delta(
        BudgetDelta{name, 0, 0, std::make_shared<Budget>(parse_budget_json(name, json))}, Time());
  }
  const http::Request request{.header_lines = "X-Key: k\r\n", .peer_ip = "192.0.2.1"};
  ClientKeyResolver keys(request, 0);
  GateReader reader;
  using enum GateReader::Status;
  ASSERT_EQ(reader.read_request("/v1/gate/ip,a%3Akey/100%,jobs/../x", keys, catalog), kOk);
  ASSERT_EQ(reader.get_items().size(), 2);
  EXPECT_EQ(to_tuple(reader.get_items()[0]), std::tuple("ip", "192.0.2.1", "", 1, 0));
  EXPECT_EQ(to_tuple(reader.get_items()[1]), std::tuple("a:key", "k", "", 1, 0));
  EXPECT_EQ(reader.read_request("/v1/gate/ip,jobs", keys, catalog), kConcurrencyBudget);
  EXPECT_EQ(reader.read_request("/v1/gate/ip,", keys, catalog), kUnknownBudget);
  EXPECT_EQ(reader.read_request("/v1/gate/" + std::string(kMaxCheckItems, ','), keys, catalog),
            kTooManyBudgets);
}

}  // namespace
}  // namespace allot::agent::api
