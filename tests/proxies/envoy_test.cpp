#include <gmock/gmock.h>

#include <format>

#include "agent/frontend/envoy/grpc_session.h"
#include "agent/frontend/envoy/messages.pb.h"
#include "tests/proxies/grpc_client.h"
#include "tests/support/http2_frame_client.h"
#include "tests/support/standalone_deployment.h"

namespace allot::test {
namespace {

namespace pb = agent::envoy::pb;
using namespace std::string_literals;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::Ne;

constexpr const char* kHealthCheck = "/grpc.health.v1.Health/Check";

struct DescriptorSpec {
  StringList entries;  // Each like "key=value".
  std::optional<std::uint64_t> hits;
  bool refund = false;
};

// Splits `entry`, which is "key=value", or "key" to match any value.
std::pair<std::string, std::optional<std::string>> split_entry(const std::string& entry) {
  const std::size_t equals = entry.find('=');
  if (equals == std::string::npos) return {entry, std::nullopt};
  return {entry.substr(0, equals), entry.substr(equals + 1)};
}

std::string encode_request(const std::vector<DescriptorSpec>& descriptors, std::uint32_t hits = 0) {
  pb::Request message;
  message.set_domain("edge");
  message.set_hits_addend(hits);
  for (const DescriptorSpec& spec : descriptors) {
    pb::Descriptor& descriptor = *message.add_descriptors();
    for (const std::string& text : spec.entries) {
      pb::Pair& entry = *descriptor.add_entries();
      entry.set_key(split_entry(text).first);
      entry.set_value(split_entry(text).second.value());
    }
    if (spec.hits) descriptor.mutable_hits_addend()->set_value(*spec.hits);
    descriptor.set_is_negative_hits(spec.refund);
  }
  return message.SerializeAsString();
}

std::vector<pb::Code> get_status_codes(const pb::Response& response) {
  std::vector<pb::Code> all;
  for (const auto& status : response.statuses()) all.push_back(status.code());
  return all;
}

class EnvoyTest : public testing::Test {
 protected:
  explicit EnvoyTest(StringList flags = {}) {
    flags.insert(flags.end(), {"--envoy-listen", "127.0.0.1:" + std::to_string(port)});
    fleet.add_agent(std::move(flags));
  }

  // Creates a budget that matches `entries`, and verifies that the agent has received it.
  void put_budget(const std::string& name, int limit, const StringList& entries,
                  Json budget = Json::object()) {
    Json descriptor = Json::array();
    for (const std::string& text : entries) {
      const auto [key, value] = split_entry(text);
      descriptor.push_back(value ? Json{{"key", key}, {"value", *value}} : Json{{"key", key}});
      if (!value) budget["per_key"] = true;
    }
    budget["limit"] = limit;
    budget["envoy"]["domain"] = "edge";
    budget["envoy"]["descriptor"] = descriptor;
    if (!budget.contains("kind")) budget.emplace("per", "1d");
    fleet.put_budget(name, budget);
    ASSERT_NE(get_agent().check("peek=true&key=k&budget=" + name).status, 404);
  }

  pb::Response should_rate_limit(const std::vector<DescriptorSpec>& descriptors,
                                 std::uint32_t hits = 0) const {
    const GrpcReply reply = client.call(kShouldRateLimitPath, encode_request(descriptors, hits));
    pb::Response response;
    EXPECT_EQ(reply.status, 0) << reply.error_message;
    EXPECT_TRUE(response.ParseFromString(reply.message));
    return response;
  }
  [[nodiscard]] bool is_allowed(const std::vector<DescriptorSpec>& descriptors,
                                std::uint32_t hits = 0) const {
    return should_rate_limit(descriptors, hits).overall_code() == pb::OK;
  }
  [[nodiscard]] int count_allowed_calls(int count, const StringList& entries) const {
    int allowed_count = 0;
    for (int n = 0; n < count; ++n) allowed_count += is_allowed({{entries}}) ? 1 : 0;
    return allowed_count;
  }
  // Waits for the coordinator to count `expected` tokens as used by `key`.
  void expect_used(const std::string& budget, const std::string& key, int expected) const {
    const std::string path = std::format("/v1/budgets/{}/usage?key={}", budget, key);
    Json used;
    EXPECT_TRUE(wait_until([&] {
      return (used = fleet.coordinator.get(path).parse_json().at("used")) == expected;
    })) << path
        << " has " << used << ", not " << expected;
  }
  AgentServer& get_agent() { return fleet.agents.front(); }

  StandaloneDeployment fleet{0};
  int port = allocate_port();
  GrpcClient client{port};
  const std::string alice_request = encode_request({{{"user=alice"}}});
};

TEST_F(EnvoyTest, WireFormatMatchesEnvoy) {
  put_budget("b", 5, {"user"}, {{"per", "1h"}});
  const std::string descriptor = encode_protobuf_field(1, encode_protobuf_field(1, "user") +
                                                              encode_protobuf_field(2, "al\xff")) +
                                 encode_protobuf_field(3, "\x08\x02");
  const std::string status =
      "\x08\x01" + encode_protobuf_field(2, "\x08\x05\x10\x03" + encode_protobuf_field(3, "b")) +
      "\x18\x03" + encode_protobuf_field(4, "\x08\xa0\x0b");
  EXPECT_EQ(client
                .call(kShouldRateLimitPath,
                      encode_protobuf_field(1, "edge") + encode_protobuf_field(2, descriptor))
                .message,
            "\x08\x01" + encode_protobuf_field(2, status) +
                encode_protobuf_field(3, encode_protobuf_field(1, "ratelimit-policy") +
                                             encode_protobuf_field(2, R"("b";q=5;w=3600)")) +
                encode_protobuf_field(3, encode_protobuf_field(1, "ratelimit") +
                                             encode_protobuf_field(2, R"("b";r=3;t=1440)")));
}

TEST_F(EnvoyTest, MostSpecificFullDepthMatchApplies) {
  put_budget("any", 1, {"plan", "user"});
  put_budget("free", 2, {"plan=free", "user"});
  put_budget("boss", 3, {"plan", "user=boss"});
  put_budget("deep", 4, {"plan=pro", "user", "path"});
  EXPECT_EQ(count_allowed_calls(6, {"plan=free", "user=a"}), 2);
  EXPECT_EQ(count_allowed_calls(6, {"plan=free", "user=boss"}), 2);
  EXPECT_EQ(count_allowed_calls(6, {"plan=pro", "user=boss"}), 3);
  EXPECT_EQ(count_allowed_calls(6, {"plan=pro", "user=a"}), 1);
  EXPECT_EQ(count_allowed_calls(6, {"plan=pro", "user=a", "path=/"}), 4);
  EXPECT_EQ(count_allowed_calls(6, {"plan=free"}), 6);
  EXPECT_EQ(count_allowed_calls(6, {"user=a", "plan=free"}), 6);
  EXPECT_EQ(count_allowed_calls(6, {}), 6);

  ASSERT_EQ(fleet.coordinator.send_request("DELETE", "/v1/budgets/free").status, 204);
  EXPECT_TRUE(wait_until([&] { return is_allowed({{{"plan=free", "user=a"}}}); }));
}

TEST_F(EnvoyTest, CallIsAtomicWithStatusPerDescriptor) {
  put_budget("daily", 5, {"user"});
  put_budget("short", 2, {"user"}, {{"per", "6h"}});
  put_budget("org", 9, {"org=acme"});
  const std::vector<DescriptorSpec> call{{{"org=acme"}}, {{"other=1"}}, {{"user=a"}}};
  EXPECT_TRUE(is_allowed(call, 2));
  const pb::Response denied = should_rate_limit(call);
  EXPECT_EQ(denied.overall_code(), pb::OVER_LIMIT);
  ASSERT_THAT(get_status_codes(denied), ElementsAre(pb::OK, pb::OK, pb::OVER_LIMIT));
  EXPECT_FALSE(denied.statuses(1).has_current_limit());
  const pb::Rate& rate = denied.statuses(2).current_limit();
  EXPECT_EQ(std::tuple(rate.name(), rate.requests_per_unit(), rate.unit()),
            std::tuple("short", 8, pb::DAY));
  ASSERT_EQ(denied.response_headers_to_add_size(), 3);
  EXPECT_EQ(denied.response_headers_to_add(2).key(), "retry-after");
  EXPECT_NEAR(std::stoi(denied.response_headers_to_add(2).value()), 3 * 3600, 60);
  EXPECT_EQ(count_allowed_calls(9, {"org=acme"}), 7);
  EXPECT_EQ(fleet.count_allowed_checks(5, "budget=daily&key=a"), 3);
}

TEST_F(EnvoyTest, KeysDoNotCollideOrBypassLimit) {
  put_budget("pair", 1, {"a", "b"});
  put_budget("one", 2, {"user"});
  for (const StringList& entries : std::vector<StringList>{{"a=x|y", "b=z"},
                                                           {"a=x", "b=y|z"},
                                                           {"a=x\\", "b=y|z"},
                                                           {"a=x|y\\", "b=z"},
                                                           {"a=", "b=x"},
                                                           {"a=x", "b="}}) {
    EXPECT_EQ(count_allowed_calls(2, entries), 1) << entries[0] << " " << entries[1];
  }
  EXPECT_EQ(fleet.count_allowed_checks(1, "budget=pair&key=x%7C"), 0);
  EXPECT_EQ(count_allowed_calls(3, {"user="}), 2);
  EXPECT_FALSE(is_allowed(std::vector<DescriptorSpec>(16, {{"user=" + std::string(60'000, 'b')}})));
  EXPECT_EQ(count_allowed_calls(3, {"user=" + std::string(512, 'a')}), 2);
}

TEST_F(EnvoyTest, LongValuesAreHashedLikeGateKeys) {
  put_budget("user", 2, {"user"}, {{"key_from", "header:X-Key"}});
  put_budget("pair", 1, {"a", "b"});
  const std::string prefix(800, 'k');
  EXPECT_EQ(count_allowed_calls(3, {"user=" + prefix + "1"}), 2);
  EXPECT_EQ(count_allowed_calls(3, {"user=" + prefix + "2"}), 2);
  EXPECT_EQ(count_allowed_calls(2, {"a=" + prefix + "1", "b=x"}), 1);
  EXPECT_EQ(count_allowed_calls(2, {"a=" + prefix + "2", "b=x"}), 1);
  EXPECT_EQ(count_allowed_calls(2, {"a=" + prefix + "2", "b=y"}), 1);
  const AgentServer& other = fleet.add_agent();
  EXPECT_EQ(other.send_request("GET", "/v1/gate/user", "", {{"X-Key", prefix + "1"}}).status, 429);

  const Json usage = fleet.coordinator.get("/v1/budgets/user/usage").parse_json();
  const std::string hashed_key = usage.at("keys").at(0).at("key");
  EXPECT_THAT(hashed_key, testing::StartsWith(" blake2b:"));
  EXPECT_EQ(count_allowed_calls(3, {"user=" + hashed_key}), 2);
}

TEST_F(EnvoyTest, RemoteAddressesAreGroupedLikeGateKeys) {
  put_budget("client", 2, {"remote_address"});
  put_budget("route", 1, {"path", "remote_address"});
  put_budget("other", 1, {"server"});
  EXPECT_EQ(count_allowed_calls(1, {"remote_address=2001:db8::1"}), 1);
  EXPECT_EQ(count_allowed_calls(3, {"remote_address=2001:db8::2"}), 1);
  EXPECT_EQ(fleet.count_allowed_checks(1, "budget=client&key=2001:db8::/64"), 0);
  EXPECT_EQ(count_allowed_calls(1, {"remote_address=64:ff9b::192.0.2.1"}), 1);
  EXPECT_EQ(count_allowed_calls(3, {"remote_address=192.0.2.1"}), 1);
  EXPECT_EQ(count_allowed_calls(3, {"remote_address=64:ff9b::192.0.2.2"}), 2);
  EXPECT_EQ(count_allowed_calls(1, {"path=/", "remote_address=2001:db8::1"}), 1);
  EXPECT_EQ(count_allowed_calls(1, {"path=/", "remote_address=2001:db8::2"}), 0);
  EXPECT_EQ(count_allowed_calls(1, {"server=2001:db8::1"}) +
                count_allowed_calls(1, {"server=2001:db8::2"}),
            2);
}

TEST_F(EnvoyTest, DescriptorsPeekSpendAndRefund) {
  put_budget("user", 10, {"user"}, {{"envoy", {{"charge_denied", false}}}});
  put_budget("org", 10, {"org"});
  const DescriptorSpec peek{{"user=a"}, 0};
  EXPECT_TRUE(is_allowed({{{"user=a"}, 9}, {{"org=o"}}}, 4));
  EXPECT_TRUE(is_allowed({peek, {{"org=o"}}}));
  EXPECT_FALSE(is_allowed({{{"user=a"}, ~std::uint64_t{0}}}));
  EXPECT_EQ(count_allowed_calls(2, {"user=a"}), 1);
  EXPECT_THAT(get_status_codes(should_rate_limit({peek, {{"org=o"}}, {{"org=o"}, 5, true}})),
              ElementsAre(pb::OVER_LIMIT, pb::OK, pb::OK));
  EXPECT_EQ(count_allowed_calls(9, {"org=o"}), 5);

  EXPECT_TRUE(is_allowed({{{"user=a"}, 3, true}}));
  EXPECT_TRUE(wait_until([&] { return is_allowed({{{"user=a"}, 3}}); }));
  EXPECT_FALSE(is_allowed({peek}));
}

TEST_F(EnvoyTest, LateCostAboveRemainingTokensBecomesDebt) {
  for (const char* enforcement : {"leased", "exact", "local"}) {
    for (const char* kind : {"token_bucket", "fixed_window", "sliding_window", "sliding_log"}) {
      const std::string name = std::format("{}.{}", enforcement, kind);
      put_budget(name, 1000, {name},
                 {{"kind", kind}, {"per", "366d"}, {"enforcement", enforcement}});
      int allowed_count = 0;
      const std::vector<DescriptorSpec> peek{{{name + "=a"}, 0}};
      while (allowed_count < 10 && is_allowed(peek)) {
        EXPECT_EQ(is_allowed({{{name + "=a"}, 600}}), ++allowed_count == 1) << name;
      }
      EXPECT_EQ(allowed_count, 2) << name;
      if (!name.starts_with("local")) expect_used(name, "a", 1200);
    }
  }
}

TEST_F(EnvoyTest, LateCostsOfDeniedCallCountOnce) {
  const Json yearly{{"per", "366d"}};
  put_budget("user", 100, {"user"}, yearly);
  put_budget("requests", 100, {"path"}, yearly);
  put_budget("strict", 100, {"org"}, {{"per", "366d"}, {"envoy", {{"charge_denied", false}}}});
  put_budget("closed", 0, {"closed"}, yearly);
  const auto is_allowed_with = [&](const DescriptorSpec& descriptor) {
    return is_allowed(
        {{{"user=a"}, 10}, {{"user=a"}, 5}, {{"path=p"}}, {{"org=o"}, 7}, descriptor});
  };
  EXPECT_TRUE(is_allowed_with({{"user=b"}, 1}));
  EXPECT_FALSE(is_allowed_with({{"user=b"}, 5000}));  // Above the burst.
  EXPECT_FALSE(is_allowed_with({{"closed=c"}}));
  EXPECT_FALSE(is_allowed_with({{"closed=c"}, 0}));
  expect_used("user", "a", 60);
  expect_used("user", "b", 5001);
  expect_used("requests", "p", 1);
  expect_used("strict", "o", 7);
  EXPECT_FALSE(is_allowed({{{"user=a"}}}, 41));  // The request's hits_addend is not a late cost.
  EXPECT_TRUE(is_allowed({{{"user=a"}}}, 40));
}

TEST_F(EnvoyTest, ReplyIncludesDeniedCosts) {
  put_budget("user", 24, {"user"}, {{"enforcement", "exact"}});
  EXPECT_TRUE(is_allowed({{{"user=a"}, 20}}));
  const pb::Response response = should_rate_limit({{{"user=a"}, 6}, {{"user=b"}, 3}});
  const auto get_reset_seconds = [&](int index) {
    return static_cast<double>(response.statuses(index).duration_until_reset().seconds());
  };
  EXPECT_THAT(get_status_codes(response), ElementsAre(pb::OVER_LIMIT, pb::OK));
  EXPECT_EQ(response.statuses(0).limit_remaining(), 0);
  EXPECT_NEAR(get_reset_seconds(0), 8 * 3600, 60);
  EXPECT_EQ(response.statuses(1).limit_remaining(), 21);
  EXPECT_NEAR(get_reset_seconds(1), 3 * 3600, 60);
}

TEST_F(EnvoyTest, ShadowBudgetRecordsLateCosts) {
  put_budget("trial", 1000, {"user"}, {{"per", "366d"}, {"shadow", true}});
  put_budget("real", 9000, {"user"}, {{"per", "366d"}});
  for (int n = 0; n < 3; ++n) EXPECT_TRUE(is_allowed({{{"user=a"}, 600}}));
  expect_used("trial", "a", 1800);
  expect_used("real", "a", 1800);
}

TEST_F(EnvoyTest, LateCostsInAnOutageCountInFull) {
  const StringList policies{"share", "allow", "deny"};
  for (const std::string& policy : policies) {
    put_budget(policy, 1000, {policy}, {{"per", "366d"}, {"on_outage", policy}});
    EXPECT_TRUE(is_allowed({{{policy + "=a"}, 100}}));
  }
  fleet.coordinator.stop();
  ASSERT_TRUE(get_agent().wait_for_metric("allot_coordinator_up", 0));
  for (const std::string& policy : policies) {
    for (int n = 0; n < 3; ++n) {
      EXPECT_EQ(is_allowed({{{policy + "=a"}, 600}}),
                policy == "allow" || (policy == "share" && n == 0));
    }
  }
  fleet.coordinator.start();
  for (const std::string& policy : policies) expect_used(policy, "a", 1900);
}

TEST_F(EnvoyTest, CancelledCallRecordsLateCost) {
  put_budget("user", 1000, {"user"}, {{"per", "366d"}, {"enforcement", "exact"}});
  EXPECT_TRUE(is_allowed({{{"user=a"}, 100}, {{"user=b"}, 900}}));
  Http2FrameClient frames(port);
  fleet.coordinator.get_process().send_signal(SIGSTOP);
  frames.send_bytes(
      make_call_frames(1, add_grpc_prefix(encode_request({{{"user=a"}, 600}}))) +
      make_call_frames(3, add_grpc_prefix(encode_request({{{"user=b"}, 0}, {{"user=b"}, 600}}))) +
      make_call_frames(5, add_grpc_prefix(encode_request({{{"x=y"}}}))));
  while (frames.read_trailers().stream_id != 5) {
  }
  frames.send_bytes(make_reset_frame(1) + make_reset_frame(3));
  frames.read_until_ping_ack();
  fleet.coordinator.get_process().send_signal(SIGCONT);
  expect_used("user", "a", 700);
  expect_used("user", "b", 1500);
}

TEST_F(EnvoyTest, ShadowBudgetIsReportedOnlyIfNoneIsEnforced) {
  put_budget("real", 10, {"user"});
  put_budget("trial", 2, {"user"}, {{"shadow", true}});
  put_budget("trial_org", 3, {"org"}, {{"shadow", true}});
  const pb::Response response = should_rate_limit({{{"user=a"}}, {{"org=o"}}});
  EXPECT_EQ(response.statuses(0).current_limit().name(), "real");
  EXPECT_EQ(response.statuses(0).limit_remaining(), 9);
  EXPECT_FALSE(response.statuses(1).has_current_limit());
  EXPECT_EQ(response.response_headers_to_add(0).value(), R"("real";q=10;w=86400)");
  EXPECT_EQ(should_rate_limit({{{"org=o"}}}).statuses(0).limit_remaining(), 1);
}

TEST_F(EnvoyTest, MonthUnitCoversThirtyDaysAndCalendarMonth) {
  put_budget("thirty", 900, {"a"}, {{"per", "30d"}});
  put_budget("ten", 900, {"b"}, {{"per", "10d"}});
  put_budget("calendar", 900, {"c"}, {{"kind", "fixed_window"}, {"per", "month"}});
  const pb::Response response = should_rate_limit({{{"a=k"}}, {{"b=k"}}, {{"c=k"}}});
  std::vector<std::uint32_t> limits;
  for (const auto& status : response.statuses()) {
    EXPECT_EQ(status.current_limit().unit(), pb::MONTH);
    limits.push_back(status.current_limit().requests_per_unit());
  }
  EXPECT_THAT(limits, ElementsAre(900, 2700, 900));
}

TEST_F(EnvoyTest, UnsupportedCallsAreReported) {
  put_budget("user", 100, {"user"});
  EXPECT_TRUE(is_allowed(std::vector<DescriptorSpec>(16, {{"user=a"}})));
  EXPECT_THAT(get_status_codes(should_rate_limit(std::vector<DescriptorSpec>(17, {{"user=a"}}))),
              Each(pb::OVER_LIMIT));
  EXPECT_TRUE(get_agent().wait_for_log("more than 16 budgets"));

  put_budget("slots", 1, {"job"}, {{"kind", "concurrency"}});
  const GrpcReply reply = client.call(kShouldRateLimitPath, encode_request({{{"job=1"}}}));
  EXPECT_EQ(reply.status, 9);
  EXPECT_THAT(reply.error_message, HasSubstr("'slots' is a concurrency budget"));
}

TEST_F(EnvoyTest, DescriptorCannotOverrideLimit) {
  put_budget("user", 0, {"user"});
  const std::string descriptor =
      encode_protobuf_field(1, encode_protobuf_field(1, "user") + encode_protobuf_field(2, "a")) +
      encode_protobuf_field(2, "\x08\x7f\x10\x01");
  EXPECT_THAT(client
                  .call(kShouldRateLimitPath,
                        encode_protobuf_field(1, "edge") + encode_protobuf_field(2, descriptor))
                  .message,
              testing::StartsWith("\x08\x02"));
  EXPECT_TRUE(get_agent().wait_for_log("only budgets set limits"));
}

TEST_F(EnvoyTest, ErrorsReturnStatusAndKeepConnection) {
  EXPECT_EQ(client.call(kShouldRateLimitPath, "").status, 3);
  EXPECT_EQ(
      client.call(kShouldRateLimitPath, encode_request(std::vector<DescriptorSpec>(257))).status,
      3);
  EXPECT_EQ(client.call(kShouldRateLimitPath, std::string(2 << 20, 'x')).status, 8);
  EXPECT_EQ(client.call(kShouldRateLimitPath, "\x0a\x7f").status, 13);
  EXPECT_EQ(client.call("/grpc.health.v1.Health/Watch", "").status, 12);
  EXPECT_EQ(client.call(kHealthCheck, encode_protobuf_field(1, "other")).status, 5);
  EXPECT_EQ(client.call(kHealthCheck, "").message, "\x08\x01");
  client.metadata = {{"one", std::string(40'000, 'x')}, {"two", std::string(40'000, 'x')}};
  EXPECT_EQ(client.call(kShouldRateLimitPath, alice_request).status, 8);

  Http2FrameClient frames(port);
  frames.send_bytes(make_call_frames(1, '\1' + add_grpc_prefix(alice_request).substr(1)));
  EXPECT_EQ(frames.read_trailers().headers["grpc-status"], "12");
  frames.send_bytes(
      make_call_frames(3, add_grpc_prefix(alice_request) + add_grpc_prefix(alice_request)));
  EXPECT_EQ(frames.read_trailers().headers["grpc-status"], "13");
  frames.send_bytes(make_call_frames(5, ""));
  EXPECT_EQ(frames.read_trailers().headers["grpc-status"], "13");
  frames.send_bytes(make_headers_frame(7, "application/json"));
  EXPECT_EQ(frames.read_trailers().headers[":status"], "415");
  EXPECT_EQ(frames.read_frame(NGHTTP2_RST_STREAM).payload, encode_uint32(NGHTTP2_NO_ERROR));
  for (const char byte : make_call_frames(9, add_grpc_prefix(alice_request)))
    frames.send_bytes({&byte, 1});
  EXPECT_EQ(frames.read_trailers().headers["grpc-status"], "0");
}

TEST_F(EnvoyTest, MalformedBytesCloseOnlyTheirConnection) {
  RawClient http({.host = "127.0.0.1", .port = static_cast<std::uint16_t>(port)});
  http.send_bytes(HttpRequest().to_bytes());
  const Http2Frame goaway{NGHTTP2_GOAWAY, 0, 0,
                          encode_uint32(0) + encode_uint32(NGHTTP2_PROTOCOL_ERROR)};
  EXPECT_THAT(http.read_to_end(), testing::EndsWith(goaway.to_bytes()));
  Http2FrameClient frames(port);
  frames.send_bytes(
      Http2Frame{NGHTTP2_HEADERS, NGHTTP2_FLAG_END_HEADERS, 1, "\xff\x7f"}.to_bytes());
  EXPECT_EQ(frames.read_frame(NGHTTP2_GOAWAY).payload.substr(4, 4),
            encode_uint32(NGHTTP2_COMPRESSION_ERROR));
  EXPECT_EQ(frames.read_to_end(), "");
  EXPECT_TRUE(is_allowed({{{"user=a"}}}));
}

TEST_F(EnvoyTest, ReplyObeysFlowControlWindow) {
  Http2FrameClient frames(port, "\0\4"s + encode_uint32(3));
  frames.send_bytes(make_call_frames(1, add_grpc_prefix(alice_request)));
  std::string body = frames.read_frame(NGHTTP2_DATA).payload;
  EXPECT_EQ(body.size(), 3);
  frames.send_bytes(Http2Frame{NGHTTP2_WINDOW_UPDATE, 0, 1, encode_uint32(100)}.to_bytes());
  body += frames.read_frame(NGHTTP2_DATA).payload;
  EXPECT_EQ(body, add_grpc_prefix("\x08\x01" + encode_protobuf_field(2, "\x08\x01")));
  EXPECT_EQ(frames.read_trailers().headers["grpc-status"], "0");
}

TEST_F(EnvoyTest, StreamsAndResetsAreBounded) {
  Http2FrameClient many(port);
  for (std::uint32_t n = 0; n <= 1024; ++n) many.send_bytes(make_headers_frame((2 * n) + 1));
  const Http2Frame reset = many.read_frame(NGHTTP2_RST_STREAM);
  EXPECT_EQ(reset.stream_id, 2049);
  EXPECT_EQ(reset.payload, encode_uint32(NGHTTP2_REFUSED_STREAM));

  put_budget("user", 1, {"user"});
  Http2FrameClient resets(port);
  std::string bytes;
  for (std::uint32_t n = 0; n < 40'000; ++n) {
    bytes += make_headers_frame((2 * n) + 1) + make_reset_frame((2 * n) + 1);
  }
  resets.send_bytes(bytes);
  EXPECT_NE(resets.read_frame(NGHTTP2_GOAWAY).payload.substr(4, 4),
            encode_uint32(NGHTTP2_NO_ERROR));
  EXPECT_EQ(count_allowed_calls(2, {"user=a"}), 1);
}

TEST_F(EnvoyTest, PendingCallDoesNotBlockOthersAndSpendsNothingIfCancelled) {
  put_budget("user", 1, {"user"}, {{"enforcement", "exact"}});
  Http2FrameClient frames(port);
  fleet.coordinator.get_process().send_signal(SIGSTOP);
  frames.send_bytes(make_call_frames(1, add_grpc_prefix(alice_request)) +
                    make_call_frames(3, add_grpc_prefix(encode_request({{{"x=y"}}}))));
  EXPECT_EQ(frames.read_trailers().stream_id, 3);
  frames.send_bytes(make_reset_frame(1));
  frames.read_until_ping_ack();
  fleet.coordinator.get_process().send_signal(SIGCONT);
  EXPECT_TRUE(wait_until([&] { return is_allowed({{{"user=alice"}}}); }));
  EXPECT_THAT(frames.read_until_ping_ack(), Each(Field(&Http2Frame::stream_id, Ne(1))));
}

TEST_F(EnvoyTest, ShutdownAnswersInFlightCalls) {
  Http2FrameClient frames(port);
  Http2FrameClient idle_client(port);
  idle_client.read_until_ping_ack();
  frames.send_bytes(make_headers_frame(1));
  frames.read_until_ping_ack();
  get_agent().get_process().send_signal(SIGTERM);
  EXPECT_EQ(frames.read_frame(NGHTTP2_GOAWAY).payload,
            encode_uint32(0x7fffffff) + encode_uint32(0));
  Http2Frame ping = frames.read_frame(NGHTTP2_PING);
  ping.flags = NGHTTP2_FLAG_ACK;
  frames.send_bytes(ping.to_bytes());
  EXPECT_EQ(frames.read_frame(NGHTTP2_GOAWAY).payload, encode_uint32(1) + encode_uint32(0));
  frames.send_bytes(
      Http2Frame{NGHTTP2_DATA, NGHTTP2_FLAG_END_STREAM, 1, add_grpc_prefix(alice_request)}
          .to_bytes());
  EXPECT_EQ(frames.read_trailers().headers["grpc-status"], "0");
  EXPECT_EQ(frames.read_to_end(), "");
  EXPECT_THAT(idle_client.read_to_end(),
              testing::EndsWith(Http2Frame{NGHTTP2_GOAWAY, 0, 0, std::string(8, '\0')}.to_bytes()));
  EXPECT_EQ(get_agent().get_process().wait_for_exit(), 0);
}

TEST_F(EnvoyTest, AgentWithoutCatalogIsUnavailable) {
  fleet.coordinator.stop();
  get_agent().stop();
  get_agent().start("/healthz");
  EXPECT_EQ(client.call(kShouldRateLimitPath, alice_request).status, 14);
  EXPECT_EQ(client.call(kHealthCheck, "").message, "\x08\x02");
}

TEST_F(EnvoyTest, OnlyHealthCheckNeedsNoToken) {
  get_agent().stop();
  get_agent().environment = {"ALLOT_CLIENT_TOKEN_FILE=" +
                             fleet.directory.write_file("tokens", "a-long-enough-token\n")};
  get_agent().start();
  EXPECT_EQ(client.call(kHealthCheck, "").status, 0);
  EXPECT_EQ(client.call(kShouldRateLimitPath, alice_request).status, 16);
  client.metadata = {{"authorization", "Bearer wrong"}};
  EXPECT_EQ(client.call(kShouldRateLimitPath, alice_request).status, 16);
  client.metadata["allot-token"] = "a-long-enough-token";
  EXPECT_EQ(client.call(kShouldRateLimitPath, alice_request).status, 0);
  client.metadata = {{"authorization", "Bearer a-long-enough-token"}};
  EXPECT_EQ(client.call(kShouldRateLimitPath, alice_request).status, 0);
}

// Leaves every call pending.
class NonRespondingService final : public agent::envoy::GrpcService {
 public:
  [[nodiscard]] bool accepts_token(std::string_view /*token*/) const override { return true; }
  void handle_call(agent::envoy::GrpcCall& call, Time /*now*/) override {
    call.pending_request_id = ++call_count;
  }
  void cancel_request(agent::RequestId request_id) override { cancelled.push_back(request_id); }

  agent::RequestId call_count = 0;
  std::vector<agent::RequestId> cancelled;
};

TEST(GrpcSession, SlowRequestTimesOutAndCloseCancelsPendingCalls) {
  constexpr Duration kTimeout = std::chrono::seconds(20);
  NonRespondingService service;
  agent::envoy::GrpcSession session(service);
  net::ReplyQueue replies;
  const auto receive = [&](const std::string& bytes) { session.consume({bytes}, replies); };
  const auto check_timeouts_at = [&](Duration time) {
    session.check_timeouts({Time(time), kTimeout}, replies);
    EXPECT_TRUE(session.flush(replies));
    std::string bytes;
    replies.take_ready(bytes);
    return bytes;
  };
  receive(NGHTTP2_CLIENT_MAGIC + Http2Frame{NGHTTP2_SETTINGS}.to_bytes() + make_call_frames(1, "") +
          make_reset_frame(1) + make_call_frames(3, "") + make_call_frames(5, "") +
          make_headers_frame(7) +
          Http2Frame{NGHTTP2_DATA, 0, 7, std::string(16'000, 'x')}.to_bytes());
  EXPECT_EQ(service.call_count, 2);
  EXPECT_GT(session.get_memory_usage(), 16'000);
  check_timeouts_at({});
  EXPECT_EQ(check_timeouts_at(kTimeout - Duration(1)), "");
  EXPECT_THAT(check_timeouts_at(kTimeout),
              testing::EndsWith(Http2Frame{NGHTTP2_RST_STREAM, 0, 7, encode_uint32(0)}.to_bytes()));
  EXPECT_LT(session.get_memory_usage(), 16'000);
  receive(make_reset_frame(5));
  EXPECT_THAT(service.cancelled, ElementsAre(2));
  session.on_closed();
  EXPECT_THAT(service.cancelled, ElementsAre(2, 1));
}

class ThreadedEnvoyTest : public EnvoyTest {
 protected:
  ThreadedEnvoyTest() : EnvoyTest({"--threads", "2"}) {}
};

TEST_F(ThreadedEnvoyTest, ConcurrentCallsAllowExactlyTheBurst) {
  put_budget("user", 150, {"user"});
  std::array<Http2FrameClient, 2> connections{Http2FrameClient(port), Http2FrameClient(port)};
  std::string bytes;
  for (std::uint32_t n = 0; n < 200; ++n)
    bytes += make_call_frames((2 * n) + 1, add_grpc_prefix(alice_request));
  for (Http2FrameClient& frames : connections) frames.send_bytes(bytes);
  int allowed_count = 0;
  for (Http2FrameClient& frames : connections) {
    for (int n = 0; n < 200; ++n)
      allowed_count += frames.read_frame(NGHTTP2_DATA).payload[6] == pb::OK ? 1 : 0;
  }
  EXPECT_EQ(allowed_count, 150);
}

}  // namespace
}  // namespace allot::test
