#pragma once

#include <nghttp2/nghttp2.h>

#include <memory>

#include "tests/support/raw_client.h"

namespace allot::test {

inline constexpr const char* kShouldRateLimitPath =
    "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";

struct Http2Frame {
  int type = 0;
  int flags = 0;
  std::uint32_t stream_id = 0;
  std::string payload;
  std::map<std::string, std::string> headers;  // Set only on received frames.

  [[nodiscard]] std::string to_bytes() const;
};

std::string encode_uint32(std::size_t number);
// Encodes the length-delimited field `number`. `bytes` must be shorter than 128.
std::string encode_protobuf_field(int number, const std::string& bytes);
// Returns `message` with gRPC's 5-byte length prefix.
std::string add_grpc_prefix(const std::string& message);
// Returns the HEADERS frame that starts a ShouldRateLimit call.
std::string make_headers_frame(std::uint32_t stream,
                               const std::string& content_type = "application/grpc");
std::string make_call_frames(std::uint32_t stream, const std::string& body);
std::string make_reset_frame(std::uint32_t stream);

// An HTTP/2 connection on which a test writes each frame itself. Fails as RawClient does.
class Http2FrameClient : public RawClient {
 public:
  // Sends the connection preface, with `settings` as the SETTINGS payload.
  explicit Http2FrameClient(int port, const std::string& settings = "");

  Http2Frame read_frame();
  // Skips frames of other types.
  Http2Frame read_frame(int type);
  // Waits for the next call to end, and returns its last frame.
  Http2Frame read_trailers();
  // Waits until the server has read all that was sent, and returns what it sent meanwhile.
  std::vector<Http2Frame> read_until_ping_ack();

 private:
  void decode_headers(Http2Frame& frame);

  std::shared_ptr<nghttp2_hd_inflater> inflater_;
};

}  // namespace allot::test
