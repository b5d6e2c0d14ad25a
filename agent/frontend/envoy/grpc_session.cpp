#include "agent/frontend/envoy/grpc_session.h"

#include <spdlog/spdlog.h>
#include <boost/endian/conversion.hpp>

#include <array>
#include <format>
#include <new>

#include "common/http/request.h"
#include "common/process/clock.h"

namespace allot::agent::envoy {
namespace {

// A gRPC message starts with a compression flag (1 byte) and its length (4 bytes).
constexpr std::size_t kPrefixBytes = 5;
// The bytes that HTTP/2 adds to the size of each header field.
constexpr std::size_t kHeaderOverhead = 32;

GrpcMethod parse_method(std::string_view path) {
  if (path == "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit") {
    return GrpcMethod::kShouldRateLimit;
  }
  return path == "/grpc.health.v1.Health/Check" ? GrpcMethod::kHealthCheck : GrpcMethod::kUnknown;
}

bool is_grpc_content_type(std::string_view content_type) {
  const std::string_view type = content_type.substr(0, content_type.find(';'));
  return http::equals_ignore_case(type, "application/grpc") ||
         http::equals_ignore_case(type, "application/grpc+proto");
}

unsigned char* get_length_prefix(std::string& bytes) {
  return reinterpret_cast<unsigned char*>(&bytes[1]);
}

// Envoy treats UNAUTHENTICATED as an outage, and by default allows the request without logging.
void log_invalid_token() {
  thread_local Time next_warning_at = Time::min();
  if (now() < next_warning_at) return;
  next_warning_at = now() + std::chrono::minutes(1);
  spdlog::warn(
      "rejecting Envoy's calls that have no valid client token; Envoy does not limit those "
      "requests unless failure_mode_deny is set");
}

// The approximate memory of a stream here and in nghttp2, excluding its buffer.
constexpr std::size_t kStreamOverheadBytes = 512;
constexpr std::size_t kMaxRetainedCallBytes = 2 * net::kKiB;

std::string_view to_string_view(const std::uint8_t* bytes, std::size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

nghttp2_nv make_copied_header(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view part) {
    return reinterpret_cast<std::uint8_t*>(const_cast<char*>(part.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size(), NGHTTP2_NV_FLAG_NONE};
}

nghttp2_nv make_literal_header(std::string_view name, std::string_view value) {
  nghttp2_nv header = make_copied_header(name, value);
  header.flags = NGHTTP2_NV_FLAG_NO_COPY_NAME | NGHTTP2_NV_FLAG_NO_COPY_VALUE;
  return header;
}

template <class Object, class... Arguments>
auto make_nghttp2_object(int (*create)(Object**, Arguments...), void (*destroy)(Object*),
                         std::type_identity_t<Arguments>... arguments) {
  Object* object = nullptr;
  if (create(&object, arguments...) != 0) throw std::bad_alloc();
  return std::unique_ptr<Object, void (*)(Object*)>(object, destroy);
}

bool is_end_of_stream(const nghttp2_frame_hd& frame) {
  return (frame.type == NGHTTP2_HEADERS || frame.type == NGHTTP2_DATA) &&
         (frame.flags & NGHTTP2_FLAG_END_STREAM) != 0;
}

}  // namespace

struct GrpcSession::Callbacks {
  static GrpcSession& get_session(void* self) { return *static_cast<GrpcSession*>(self); }

  static int on_begin_headers(nghttp2_session* /*http2*/, const nghttp2_frame* frame, void* self) {
    if (frame->headers.cat == NGHTTP2_HCAT_REQUEST)
      get_session(self).open_call(frame->hd.stream_id);
    return 0;
  }

  static int on_header(nghttp2_session* /*http2*/, const nghttp2_frame* frame,
                       const std::uint8_t* name, std::size_t name_size, const std::uint8_t* value,
                       std::size_t value_size, std::uint8_t /*flags*/, void* self) {
    if (GrpcCall* call = get_session(self).find_receiving_call(frame->hd.stream_id)) {
      call->handle_header(to_string_view(name, name_size), to_string_view(value, value_size));
    }
    return 0;
  }

  static int on_data_chunk(nghttp2_session* /*http2*/, std::uint8_t /*flags*/,
                           std::int32_t stream_id, const std::uint8_t* bytes, std::size_t size,
                           void* self) {
    if (GrpcCall* call = get_session(self).find_receiving_call(stream_id)) {
      call->handle_data(to_string_view(bytes, size));
      get_session(self).account_call_memory(*call);
    }
    return 0;
  }

  static int on_frame_received(nghttp2_session* /*http2*/, const nghttp2_frame* frame, void* self) {
    get_session(self).handle_frame(frame->hd);
    return 0;
  }

  // If the response ended before the request, RST_STREAM stops the client from sending.
  static int on_frame_sent(nghttp2_session* http2, const nghttp2_frame* frame, void* /*self*/) {
    const std::int32_t stream_id = frame->hd.stream_id;
    if (is_end_of_stream(frame->hd) &&
        nghttp2_session_get_stream_remote_close(http2, stream_id) == 0) {
      return nghttp2_submit_rst_stream(http2, NGHTTP2_FLAG_NONE, stream_id, NGHTTP2_NO_ERROR);
    }
    return 0;
  }

  static int on_stream_closed(nghttp2_session* http2, std::int32_t stream_id,
                              std::uint32_t /*error*/, void* self) {
    if (void* call = nghttp2_session_get_stream_user_data(http2, stream_id)) {
      get_session(self).release_call(*static_cast<GrpcCall*>(call));
    }
    return 0;
  }

  static ssize_t read_reply(nghttp2_session* http2, std::int32_t stream_id, std::uint8_t* buffer,
                            std::size_t capacity, std::uint32_t* flags, nghttp2_data_source* source,
                            void* /*self*/) {
    GrpcCall& call = *static_cast<GrpcCall*>(source->ptr);
    const auto count =
        call.buffer_.copy(reinterpret_cast<char*>(buffer), capacity, call.state_.sent_bytes);
    call.state_.sent_bytes += count;
    if (call.state_.sent_bytes == call.buffer_.size()) {
      *flags = NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
      const nghttp2_nv ok = make_literal_header("grpc-status", "0");
      if (nghttp2_submit_trailer(http2, stream_id, &ok, 1) != 0)
        return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
    return static_cast<ssize_t>(count);
  }

  static auto make_server(GrpcSession* self) {
    const auto callbacks =
        make_nghttp2_object(nghttp2_session_callbacks_new, nghttp2_session_callbacks_del);
    nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks.get(), on_begin_headers);
    nghttp2_session_callbacks_set_on_header_callback(callbacks.get(), on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks.get(), on_data_chunk);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks.get(), on_frame_received);
    nghttp2_session_callbacks_set_on_frame_send_callback(callbacks.get(), on_frame_sent);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks.get(), on_stream_closed);
    const auto options = make_nghttp2_object(nghttp2_option_new, nghttp2_option_del);
    nghttp2_option_set_no_closed_streams(options.get(), 1);
    nghttp2_option_set_stream_reset_rate_limit(options.get(), kResetBurst, kResetsPerSecond);
    return make_nghttp2_object(nghttp2_session_server_new2, nghttp2_session_del, callbacks.get(),
                               self, options.get());
  }
};

void GrpcCall::handle_header(std::string_view name, std::string_view value) {
  state_.header_bytes += name.size() + value.size() + kHeaderOverhead;
  if (state_.header_bytes > net::kMaxHeadBytes) return;
  if (name == ":path") {
    state_.method = parse_method(value);
  } else if (name == ":method") {
    state_.is_post = value == "POST";
  } else if (name == "content-type") {
    state_.is_grpc = is_grpc_content_type(value);
  } else if (name == "authorization") {
    state_.is_authorized |= session_.service_.accepts_token(http::parse_bearer_token(value));
  } else if (name == "allot-token") {
    state_.is_authorized |= session_.service_.accepts_token(value);
  }
}

void GrpcCall::validate_headers() {
  if (state_.header_bytes > net::kMaxHeadBytes) {
    send_error(GrpcStatus::kResourceExhausted,
               std::format("the headers may be at most {} bytes", net::kMaxHeadBytes));
  } else if (!state_.is_post || !state_.is_grpc) {
    send_error(GrpcStatus::kInternal, "this address takes only a POST of application/grpc",
               state_.is_post ? "415" : "405");
  } else if (state_.method == GrpcMethod::kUnknown) {
    send_error(GrpcStatus::kUnimplemented,
               std::format("an agent serves {}/ShouldRateLimit and grpc.health.v1.Health/Check",
                           kServiceName));
  } else if (state_.method != GrpcMethod::kHealthCheck && !state_.is_authorized &&
             !session_.service_.accepts_token({})) {
    log_invalid_token();
    send_error(GrpcStatus::kUnauthenticated,
               "send a client token, as 'authorization: Bearer' or 'allot-token'");
  }
}

void GrpcCall::handle_data(std::string_view data) {
  if (buffer_.size() + data.size() <= kPrefixBytes + kMaxRequestBytes) {
    buffer_ += data;
  } else {
    send_error(GrpcStatus::kResourceExhausted,
               std::format("a message may be at most {} bytes", kMaxRequestBytes));
  }
}

bool GrpcCall::parse_request(google::protobuf::MessageLite& message) {
  if (buffer_.size() < kPrefixBytes ||
      boost::endian::load_big_u32(get_length_prefix(buffer_)) != buffer_.size() - kPrefixBytes) {
    send_error(GrpcStatus::kInternal, "a call takes exactly one complete message");
  } else if (buffer_[0] != 0) {
    send_error(GrpcStatus::kUnimplemented, "a message may not be compressed");
  } else if (!message.ParseFromArray(buffer_.data() + kPrefixBytes,
                                     static_cast<int>(buffer_.size() - kPrefixBytes))) {
    send_error(GrpcStatus::kInternal, "the message is not valid protobuf");
  } else {
    return true;
  }
  return false;
}

void GrpcCall::send_reply(const google::protobuf::MessageLite& message) {
  buffer_.assign(kPrefixBytes, '\0');
  message.AppendToString(&buffer_);
  boost::endian::store_big_u32(get_length_prefix(buffer_),
                               static_cast<std::uint32_t>(buffer_.size() - kPrefixBytes));
  const std::array headers{make_literal_header(":status", "200"),
                           make_literal_header("content-type", "application/grpc")};
  const nghttp2_data_provider body{{.ptr = this}, GrpcSession::Callbacks::read_reply};
  nghttp2_submit_response(session_.http2_.get(), state_.stream_id, headers.data(), headers.size(),
                          &body);
  session_.record_reply(*this);
}

void GrpcCall::send_error(GrpcStatus status, std::string_view error_message,
                          std::string_view http_status) {
  const std::string code = std::to_string(static_cast<int>(status));
  const std::array headers{make_copied_header(":status", http_status),
                           make_literal_header("content-type", "application/grpc"),
                           make_literal_header("grpc-accept-encoding", "identity"),
                           make_copied_header("grpc-status", code),
                           make_copied_header("grpc-message", error_message)};
  nghttp2_submit_response(session_.http2_.get(), state_.stream_id, headers.data(), headers.size(),
                          nullptr);
  session_.record_reply(*this);
}

GrpcSession::GrpcSession(GrpcService& service)
    : service_(service), http2_(Callbacks::make_server(this)) {
  static constexpr std::array<nghttp2_settings_entry, 3> kSettings{
      {{NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, kMaxStreams},
       {NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, net::kMaxHeadBytes},
       {NGHTTP2_SETTINGS_NO_RFC7540_PRIORITIES, 1}}};
  nghttp2_submit_settings(http2_.get(), NGHTTP2_FLAG_NONE, kSettings.data(), kSettings.size());
  nghttp2_session_set_local_window_size(http2_.get(), NGHTTP2_FLAG_NONE, 0, kMaxRequestBytes);
}

// Calls are dispatched after all of `input` is parsed, so one that it also cancels spends nothing.
net::ConsumeResult GrpcSession::consume(const net::Input& input, net::ReplyQueue& replies) {
  now_ = input.now;
  replies_to_wake_ = nullptr;
  received_calls_.clear();
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(input.bytes.data());
  if (nghttp2_session_mem_recv(http2_.get(), bytes, input.bytes.size()) < 0) {
    nghttp2_session_terminate_session(http2_.get(), NGHTTP2_PROTOCOL_ERROR);
    flush(replies);
    return {.action = net::NextAction::kClose};
  }
  for (GrpcCall* call : received_calls_) {
    if (call->state_.stage == GrpcCall::Stage::kReceived && !call->pending_request_id)
      service_.handle_call(*call, now_);
  }
  return {.consumed_bytes = input.bytes.size()};
}

void GrpcSession::reject(net::RejectReason /*reason*/, net::ReplyQueue& replies) {
  nghttp2_session_terminate_session(http2_.get(), NGHTTP2_ENHANCE_YOUR_CALM);
  flush(replies);
}

bool GrpcSession::flush(net::ReplyQueue& replies) {
  ssize_t size = 0;
  replies.append([&](std::string& out) {
    const std::uint8_t* bytes = nullptr;
    while ((size = nghttp2_session_mem_send(http2_.get(), &bytes)) > 0)
      out += to_string_view(bytes, size);
  });
  replies_to_wake_ = &replies;
  return size == 0 && (nghttp2_session_want_read(http2_.get()) != 0 ||
                       nghttp2_session_want_write(http2_.get()) != 0);
}

bool GrpcSession::check_timeouts(const net::TimeoutCheck& timeouts, net::ReplyQueue& replies) {
  now_ = timeouts.now;
  if (free_calls_.size() == calls_.size()) {
    free_calls_.clear();
    calls_.clear();
    memory_usage_ = 0;
  }
  for (const auto& call : calls_) {
    if (now_ - call->state_.started_at >= timeouts.request_timeout) time_out_call(*call);
  }
  if (timeouts.stopping && phase_ == Phase::kServing) send_shutdown_notice(replies);
  if (phase_ == Phase::kShutdownNoticeSent && now_ >= goaway_deadline_) send_goaway();
  if (nghttp2_session_want_write(http2_.get()) != 0) replies.request_flush();
  return true;
}

void GrpcSession::on_closed() {
  for (const auto& call : calls_) cancel_pending_call(*call);
}

void GrpcSession::record_reply(GrpcCall& call) {
  call.pending_request_id.reset();
  call.state_.stage = GrpcCall::Stage::kReplied;
  account_call_memory(call);
  if (replies_to_wake_ != nullptr) std::exchange(replies_to_wake_, nullptr)->request_flush();
}

void GrpcSession::open_call(std::int32_t stream_id) {
  if (free_calls_.empty()) free_calls_.push_back(calls_.emplace_back(new GrpcCall(*this)).get());
  GrpcCall& call = *free_calls_.back();
  free_calls_.pop_back();
  call.state_ = {.stream_id = stream_id, .stage = GrpcCall::Stage::kReceiving, .started_at = now_};
  account_call_memory(call);
  nghttp2_session_set_stream_user_data(http2_.get(), stream_id, &call);
}

GrpcCall* GrpcSession::find_receiving_call(std::int32_t stream_id) const {
  auto* call =
      static_cast<GrpcCall*>(nghttp2_session_get_stream_user_data(http2_.get(), stream_id));
  return call != nullptr && call->state_.stage == GrpcCall::Stage::kReceiving ? call : nullptr;
}

void GrpcSession::handle_frame(const nghttp2_frame_hd& frame) {
  const bool is_ping_ack = frame.type == NGHTTP2_PING && (frame.flags & NGHTTP2_FLAG_ACK) != 0;
  if (is_ping_ack && phase_ == Phase::kShutdownNoticeSent) send_goaway();
  GrpcCall* call = find_receiving_call(frame.stream_id);
  if (call == nullptr) return;
  if (frame.type == NGHTTP2_HEADERS) call->validate_headers();
  if (is_end_of_stream(frame) && call->state_.stage == GrpcCall::Stage::kReceiving) {
    call->state_.stage = GrpcCall::Stage::kReceived;
    received_calls_.push_back(call);
  }
}

void GrpcSession::release_call(GrpcCall& call) {
  cancel_pending_call(call);
  call.state_.stage = GrpcCall::Stage::kUnused;
  call.buffer_.clear();
  if (call.buffer_.capacity() > kMaxRetainedCallBytes) call.buffer_.shrink_to_fit();
  account_call_memory(call);
  free_calls_.push_back(&call);
}

void GrpcSession::cancel_pending_call(GrpcCall& call) {
  if (const auto request_id = std::exchange(call.pending_request_id, std::nullopt))
    service_.cancel_request(*request_id);
}

void GrpcSession::account_call_memory(GrpcCall& call) {
  memory_usage_ -=
      std::exchange(call.accounted_bytes_, kStreamOverheadBytes + call.buffer_.capacity());
  memory_usage_ += call.accounted_bytes_;
}

// The client is too slow to send its request, or to open its flow-control window for the reply.
void GrpcSession::time_out_call(GrpcCall& call) {
  call.state_.started_at = now_;
  if (call.state_.stage == GrpcCall::Stage::kReceiving) {
    call.send_error(GrpcStatus::kDeadlineExceeded, "the request took too long to arrive");
  } else if (call.state_.stage == GrpcCall::Stage::kReplied) {
    nghttp2_submit_rst_stream(http2_.get(), NGHTTP2_FLAG_NONE, call.state_.stream_id,
                              NGHTTP2_CANCEL);
  }
}

// Calls in flight are still served, because they arrive before the PING's ACK. nghttp2 sends a PING
// ahead of all queued frames, so the notice is flushed first.
void GrpcSession::send_shutdown_notice(net::ReplyQueue& replies) {
  phase_ = Phase::kShutdownNoticeSent;
  goaway_deadline_ = now_ + kGoAwayTimeout;
  nghttp2_submit_shutdown_notice(http2_.get());
  flush(replies);
  nghttp2_submit_ping(http2_.get(), NGHTTP2_FLAG_NONE, nullptr);
}

void GrpcSession::send_goaway() {
  phase_ = Phase::kGoAwaySent;
  nghttp2_submit_goaway(http2_.get(), NGHTTP2_FLAG_NONE,
                        nghttp2_session_get_last_proc_stream_id(http2_.get()), NGHTTP2_NO_ERROR,
                        nullptr, 0);
}

}  // namespace allot::agent::envoy
