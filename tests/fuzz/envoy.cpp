#include "agent/frontend/envoy/envoy_frontend.h"
#include "agent/frontend/envoy/messages.pb.h"
#include "tests/fuzz/fuzz_target.h"
#include "tests/fuzz/offline_agent.h"
#include "tests/support/http2_frame_client.h"

namespace allot::fuzz {
namespace {

namespace pb = agent::envoy::pb;
using test::Http2Frame;

std::string make_http2_preface() {
  return NGHTTP2_CLIENT_MAGIC + Http2Frame{NGHTTP2_SETTINGS}.to_bytes();
}

// Requires `sent` to consist of complete frames. Returns the concatenated DATA payloads.
std::string extract_data_payloads(std::string_view sent) {
  constexpr std::size_t kHeadBytes = 9;
  std::string data;
  while (!sent.empty()) {
    require_true(sent.size() >= kHeadBytes && sent[0] == 0, "a frame has a head, and is small");
    const std::size_t size = (std::uint8_t(sent[1]) * 256U) + std::uint8_t(sent[2]);
    require_true(sent.size() >= kHeadBytes + size, "a frame is whole");
    if (sent[3] == NGHTTP2_DATA) data += sent.substr(kHeadBytes, size);
    sent.remove_prefix(kHeadBytes + size);
  }
  return data;
}

std::string feed_envoy_frontend(std::string_view bytes) {
  static OfflineAgent offline_agent;
  static agent::envoy::EnvoyFrontend frontend(offline_agent.get_runtime(),
                                              offline_agent.get_listeners());
  return extract_data_payloads(feed_protocol(frontend.make_protocol_factory(), bytes));
}

bool fuzz_grpc(std::string_view input) { return !feed_envoy_frontend(input).empty(); }

bool fuzz_envoy_message(std::string_view input) {
  const std::string message(input.substr(0, 16'000));  // Fits one frame.
  const std::string data = feed_envoy_frontend(
      make_http2_preface() + test::make_call_frames(1, test::add_grpc_prefix(message)));
  if (data.empty()) return false;
  pb::Request request;
  pb::Response response;
  require_true(request.ParseFromString(message) && response.ParseFromString(data.substr(5)),
               "a request that is answered parses, and so does its answer");
  require_true(response.statuses_size() == request.descriptors_size(),
               "each descriptor has a status");
  return true;
}

std::string make_envoy_message(std::uint64_t hits, bool refund) {
  pb::Request request;
  request.set_domain("edge");
  pb::Descriptor& descriptor = *request.add_descriptors();
  for (const auto& [key, value] : {std::pair("plan", "free"), {"user", "a|b"}}) {
    pb::Pair& entry = *descriptor.add_entries();
    entry.set_key(key);
    entry.set_value(value);
  }
  *request.add_descriptors() = descriptor;
  descriptor.mutable_hits_addend()->set_value(hits);
  descriptor.set_is_negative_hits(refund);
  return request.SerializeAsString();
}

SeedCorpus make_envoy_message_seeds() {
  return {make_envoy_message(0, false), make_envoy_message(5000, false),
          make_envoy_message(2, true)};
}

SeedCorpus make_grpc_seeds() {
  const std::string body = test::add_grpc_prefix(make_envoy_message(1, false));
  return {make_http2_preface() + test::make_call_frames(1, body) + test::make_call_frames(3, body),
          make_http2_preface() + test::make_headers_frame(1) + test::make_call_frames(3, body) +
              test::make_reset_frame(1) + test::make_headers_frame(5, "text/plain") +
              Http2Frame{NGHTTP2_PING, 0, 0, "12345678"}.to_bytes()};
}

}  // namespace

const FuzzTarget kGrpcTarget{"grpc", fuzz_grpc, make_grpc_seeds};
const FuzzTarget kEnvoyMessageTarget{"envoy_message", fuzz_envoy_message, make_envoy_message_seeds};

}  // namespace allot::fuzz
