#include "common/wire/codec.h"

#include "common/budget/serialization.h"
#include "common/wire/convert.h"

namespace allot {
namespace {

// A protobuf message retains its peak memory, so it is reallocated after a large frame.
template <class Message>
void trim_message(Message& message, std::size_t frame_bytes) {
  if (frame_bytes > kTargetFrameBytes / 4) message = Message();
}

template <class Frame, class Message>
std::string_view serialize_frame(const Frame& frame, Message& message, std::string& bytes) {
  message.Clear();
  wire::write(frame, message);
  message.SerializeToString(&bytes);
  trim_message(message, bytes.size());
  return bytes;
}

template <class Frame, class Message>
void parse_frame(std::string_view bytes, Message& message, Frame& frame) {
  if (bytes.size() > kMaxFrameBytes) throw InvalidFrameError("the frame is too large");
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    throw InvalidFrameError("the frame is not a valid link.proto message");
  }
  try {
    wire::read(message, frame);
  } catch (const InvalidInput& error) {
    throw InvalidFrameError(error.what());
  }
  trim_message(message, bytes.size());
}

}  // namespace

struct Codec::Buffers {
  pb::AgentFrame agent_frame;
  pb::CoordinatorFrame coordinator_frame;
  std::string bytes;
};

Codec::Codec() = default;
Codec::~Codec() = default;

std::string_view Codec::encode(const AgentFrame& frame) {
  return serialize_frame(frame, buffers_->agent_frame, buffers_->bytes);
}

std::string_view Codec::encode(const CoordinatorFrame& frame) {
  return serialize_frame(frame, buffers_->coordinator_frame, buffers_->bytes);
}

void Codec::decode(std::string_view bytes, AgentFrame& frame) {
  parse_frame(bytes, buffers_->agent_frame, frame);
}

void Codec::decode(std::string_view bytes, CoordinatorFrame& frame) {
  parse_frame(bytes, buffers_->coordinator_frame, frame);
}

}  // namespace allot
