#include "tests/support/http2_frame_client.h"

#include <boost/endian/conversion.hpp>
#include <stdexcept>

namespace allot::test {
namespace {

const std::uint8_t* to_byte_pointer(std::string_view text) {
  return reinterpret_cast<const std::uint8_t*>(text.data());
}

// Encodes an HPACK literal without indexing. `name` and `value` must be under 127 bytes.
std::string encode_hpack_literal(const std::string& name, const std::string& value) {
  return std::string{'\0', static_cast<char>(name.size())} + name +
         static_cast<char>(value.size()) + value;
}

}  // namespace

std::string encode_uint32(std::size_t number) {
  std::string bytes(4, '\0');
  boost::endian::store_big_u32(reinterpret_cast<std::uint8_t*>(bytes.data()),
                               static_cast<std::uint32_t>(number));
  return bytes;
}

std::string encode_protobuf_field(int number, const std::string& bytes) {
  return std::string{static_cast<char>((number << 3) | 2), static_cast<char>(bytes.size())} + bytes;
}

std::string Http2Frame::to_bytes() const {
  return encode_uint32(payload.size()).substr(1) + static_cast<char>(type) +
         static_cast<char>(flags) + encode_uint32(stream_id) + payload;
}

std::string add_grpc_prefix(const std::string& message) {
  return '\0' + encode_uint32(message.size()) + message;
}

std::string make_headers_frame(std::uint32_t stream, const std::string& content_type) {
  const std::string block = encode_hpack_literal(":method", "POST") +
                            encode_hpack_literal(":scheme", "http") +
                            encode_hpack_literal(":path", kShouldRateLimitPath) +
                            encode_hpack_literal(":authority", "allot") +
                            encode_hpack_literal("content-type", content_type);
  return Http2Frame{NGHTTP2_HEADERS, NGHTTP2_FLAG_END_HEADERS, stream, block}.to_bytes();
}

std::string make_call_frames(std::uint32_t stream, const std::string& body) {
  return make_headers_frame(stream) +
         Http2Frame{NGHTTP2_DATA, NGHTTP2_FLAG_END_STREAM, stream, body}.to_bytes();
}

std::string make_reset_frame(std::uint32_t stream) {
  return Http2Frame{NGHTTP2_RST_STREAM, 0, stream, encode_uint32(NGHTTP2_CANCEL)}.to_bytes();
}

Http2FrameClient::Http2FrameClient(int port, const std::string& settings)
    : RawClient({.host = "127.0.0.1", .port = static_cast<std::uint16_t>(port)}) {
  nghttp2_hd_inflater* inflater = nullptr;
  if (nghttp2_hd_inflate_new(&inflater) != 0) throw std::bad_alloc();
  inflater_.reset(inflater, nghttp2_hd_inflate_del);
  send_bytes(NGHTTP2_CLIENT_MAGIC + Http2Frame{NGHTTP2_SETTINGS, 0, 0, settings}.to_bytes());
}

Http2Frame Http2FrameClient::read_frame() {
  const std::string head = read_bytes(9);
  Http2Frame frame{head[3], head[4], boost::endian::load_big_u32(to_byte_pointer(head) + 5),
                   read_bytes(boost::endian::load_big_u24(to_byte_pointer(head)))};
  if (frame.type == NGHTTP2_HEADERS) decode_headers(frame);
  return frame;
}

Http2Frame Http2FrameClient::read_frame(int type) {
  for (;;) {
    if (Http2Frame frame = read_frame(); frame.type == type) return frame;
  }
}

Http2Frame Http2FrameClient::read_trailers() {
  for (;;) {
    Http2Frame frame = read_frame(NGHTTP2_HEADERS);
    if ((frame.flags & NGHTTP2_FLAG_END_STREAM) != 0) return frame;
  }
}

// Pings twice, because a ping's ACK overtakes the other frames of the same write.
std::vector<Http2Frame> Http2FrameClient::read_until_ping_ack() {
  std::vector<Http2Frame> frames;
  for (int ping = 0; ping < 2; ++ping) {
    send_bytes(Http2Frame{NGHTTP2_PING, 0, 0, "12345678"}.to_bytes());
    for (Http2Frame frame = read_frame(); frame.type != NGHTTP2_PING; frame = read_frame())
      frames.push_back(frame);
  }
  return frames;
}

void Http2FrameClient::decode_headers(Http2Frame& frame) {
  std::string_view undecoded = frame.payload;
  for (int flags = 0; (flags & NGHTTP2_HD_INFLATE_FINAL) == 0;) {
    nghttp2_nv header{};
    const ssize_t consumed = nghttp2_hd_inflate_hd2(
        inflater_.get(), &header, &flags, to_byte_pointer(undecoded), undecoded.size(), 1);
    if (consumed < 0) throw std::runtime_error("the server's headers are malformed");
    undecoded.remove_prefix(consumed);
    if ((flags & NGHTTP2_HD_INFLATE_EMIT) == 0) continue;
    frame.headers[{header.name, header.name + header.namelen}] = {header.value,
                                                                  header.value + header.valuelen};
  }
  nghttp2_hd_inflate_end_headers(inflater_.get());
}

}  // namespace allot::test
