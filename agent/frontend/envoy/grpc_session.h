#pragma once

#include <google/protobuf/message_lite.h>
#include <nghttp2/nghttp2.h>

#include <memory>
#include <string>
#include <vector>

#include "agent/core/check.h"
#include "common/net/limits.h"
#include "common/net/protocol.h"

namespace allot::agent::envoy {

inline constexpr std::string_view kServiceName = "envoy.service.ratelimit.v3.RateLimitService";
// Envoy may copy a client's 60 KiB header into many descriptors, and fails open on an error.
inline constexpr std::size_t kMaxRequestBytes = net::kMiB;

// gRPC's status codes.
enum class GrpcStatus : std::uint8_t {
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kUnauthenticated = 16,
};

enum class GrpcMethod : std::uint8_t { kUnknown, kShouldRateLimit, kHealthCheck };

class GrpcCall;
class GrpcSession;

// The service behind the sessions of one loop.
class GrpcService {
 public:
  virtual ~GrpcService() = default;
  // An empty `token` means that none was sent.
  [[nodiscard]] virtual bool accepts_token(std::string_view token) const = 0;
  // Sends a reply or an error, either at once or after setting `call.pending_request_id`.
  virtual void handle_call(GrpcCall& call, Time now) = 0;
  // Reports that the call with this `pending_request_id` was cancelled.
  virtual void cancel_request(RequestId request_id) = 0;
};

// One unary gRPC call, valid until it is answered or cancelled.
class GrpcCall {
 public:
  [[nodiscard]] GrpcMethod get_method() const { return state_.method; }
  // Sends an error and returns false if the request is not a valid `message`.
  [[nodiscard]] bool parse_request(google::protobuf::MessageLite& message);
  [[nodiscard]] std::size_t size() const { return buffer_.size(); }

  void send_reply(const google::protobuf::MessageLite& message);
  // `error_message` must be printable ASCII without '%'.
  void send_error(GrpcStatus status, std::string_view error_message,
                  std::string_view http_status = "200");

  std::optional<RequestId> pending_request_id;

 private:
  friend class GrpcSession;

  enum class Stage : std::uint8_t { kUnused, kReceiving, kReceived, kReplied };
  struct State {
    std::int32_t stream_id = 0;
    Stage stage = Stage::kUnused;
    Time started_at;
    GrpcMethod method = GrpcMethod::kUnknown;
    bool is_post = false;
    bool is_grpc = false;
    bool is_authorized = false;
    std::size_t header_bytes = 0;
    std::size_t sent_bytes = 0;
  };

  explicit GrpcCall(GrpcSession& session) : session_(session) {}

  void handle_header(std::string_view name, std::string_view value);
  // Sends an error unless the headers are valid.
  void validate_headers();
  void handle_data(std::string_view data);

  GrpcSession& session_;
  State state_;
  std::string buffer_;               // The request, and then the reply.
  std::size_t accounted_bytes_ = 0;  // Included in the session's `memory_usage_`.
};

// The maximum concurrent calls on a connection. Envoy opens another connection for more.
inline constexpr std::uint32_t kMaxStreams = 1024;
// A client that cancels calls faster than this is sent a GOAWAY.
inline constexpr std::uint64_t kResetBurst = 10'000;
inline constexpr std::uint64_t kResetsPerSecond = 1000;
// How long new calls are accepted from a client that does not acknowledge the shutdown notice.
inline constexpr Duration kGoAwayTimeout = std::chrono::milliseconds(500);

// The server side of one HTTP/2 connection that carries unary gRPC calls. Used on one loop.
class GrpcSession final : public net::Protocol {
 public:
  // `service` is not used after on_closed().
  explicit GrpcSession(GrpcService& service);

  net::ConsumeResult consume(const net::Input& input, net::ReplyQueue& replies) override;
  void reject(net::RejectReason reason, net::ReplyQueue& replies) override;
  bool flush(net::ReplyQueue& replies) override;
  bool check_timeouts(const net::TimeoutCheck& timeouts, net::ReplyQueue& replies) override;
  void on_closed() override;
  [[nodiscard]] std::size_t get_memory_usage() const override { return memory_usage_; }

 private:
  friend class GrpcCall;
  struct Callbacks;
  enum class Phase : std::uint8_t { kServing, kShutdownNoticeSent, kGoAwaySent };

  void record_reply(GrpcCall& call);

  void open_call(std::int32_t stream_id);
  [[nodiscard]] GrpcCall* find_receiving_call(std::int32_t stream_id) const;
  void handle_frame(const nghttp2_frame_hd& frame);
  void release_call(GrpcCall& call);
  void cancel_pending_call(GrpcCall& call);
  void account_call_memory(GrpcCall& call);

  void time_out_call(GrpcCall& call);
  void send_shutdown_notice(net::ReplyQueue& replies);
  void send_goaway();

  GrpcService& service_;
  std::vector<std::unique_ptr<GrpcCall>> calls_;
  std::vector<GrpcCall*> free_calls_;
  std::vector<GrpcCall*> received_calls_;  // Completed by the current consume().
  std::size_t memory_usage_ = 0;
  net::ReplyQueue* replies_to_wake_ = nullptr;  // Null while a flush is already scheduled.
  Time now_;
  Phase phase_ = Phase::kServing;
  Time goaway_deadline_;
  std::unique_ptr<nghttp2_session, void (*)(nghttp2_session*)> http2_;
};

}  // namespace allot::agent::envoy
