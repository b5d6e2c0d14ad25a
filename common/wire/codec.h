#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "common/wire/messages.h"

namespace allot {

// The HTTP path of the link's WebSocket.
inline constexpr std::string_view kLinkPath = "/v1/link";
// The maximum accepted size: kTargetFrameBytes, plus the item that exceeded it.
inline constexpr std::size_t kMaxFrameBytes = 2 * kTargetFrameBytes;

// what() names the invalid field.
class InvalidFrameError : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// Encodes and decodes frames as in link.proto. Reuse the codec and the frames passed to decode() to
// avoid allocation. Not thread-safe.
class Codec {
 public:
  Codec();
  ~Codec();

  // The bytes are valid until the next encode().
  std::string_view encode(const AgentFrame& frame);
  std::string_view encode(const CoordinatorFrame& frame);

  // Overwrites `frame`, or throws InvalidFrameError and leaves it unspecified. From a handshake
  // with another protocol version, only the versions, the sender's name and the error are decoded.
  void decode(std::string_view bytes, AgentFrame& frame);
  void decode(std::string_view bytes, CoordinatorFrame& frame);

 private:
  struct Buffers;
  std::indirect<Buffers> buffers_;
};

}  // namespace allot
