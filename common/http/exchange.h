#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "common/net/reply_queue.h"
#include "common/net/websocket.h"

namespace allot::http {

// Written verbatim, so neither string may contain a line break.
struct Header {
  std::string_view name;
  std::string_view value;
};

inline constexpr std::string_view kJson = "application/json";

// The views must be valid until the reply has been written.
struct Reply {
  int status = 200;
  std::string_view content_type;  // Omitted if empty.
  std::string_view body;
  std::span<const Header> headers;  // Except Content-Type, Content-Length and Connection.
};

// The properties of a request that determine the format of its reply.
struct Framing {
  bool keep_alive = false;
  bool http_1_0 = false;
  bool is_head = false;
};

// Sends the reply to one request. Only the first reply has any effect.
class Responder {
 public:
  virtual void send(const Reply& reply) = 0;
  // Sends the body that format_problem() returns, as application/problem+json.
  void send_problem(int status, std::string_view detail, std::span<const Header> headers = {},
                    std::string_view code = {});

 protected:
  ~Responder() = default;
};

// A reply that is sent after the handler has returned, with the threading rules of net::ReplySlot.
// Destroying it unanswered sends a 500, so that later replies are not blocked.
class DeferredReply final : public Responder {
 public:
  DeferredReply() = default;
  DeferredReply(net::ReplySlot slot, Framing framing) : slot_(std::move(slot)), framing_(framing) {}
  DeferredReply(DeferredReply&&) noexcept = default;
  DeferredReply& operator=(DeferredReply&& other) noexcept;
  ~DeferredReply() { fail_if_unanswered(); }

  // A no-op if the connection has closed.
  void send(const Reply& reply) override;
  // send() in two steps, so that the loop need not copy a large body. Any thread may call
  // prepare().
  [[nodiscard]] std::string prepare(const Reply& reply) const;
  void send_prepared(std::string bytes);
  [[nodiscard]] bool has_hung_up() const { return slot_.has_hung_up(); }
  void on_hang_up(net::HangUp hang_up, net::Task task) {
    slot_.on_hang_up(hang_up, std::move(task));
  }

 private:
  void fail_if_unanswered() noexcept;

  net::ReplySlot slot_;
  Framing framing_;
};

// Runs on the connection's loop after earlier replies are sent; never if the connection fails.
using UpgradeCallback = std::move_only_function<void(net::Upgrade)>;

// Valid while the handler runs, which calls one of send, send_problem, defer and upgrade.
class Exchange final : public Responder {
 public:
  Exchange(net::ReplyQueue& replies, Framing framing, bool can_upgrade = false)
      : replies_(replies), framing_(framing), can_upgrade_(can_upgrade) {}

  void send(const Reply& reply) override;
  [[nodiscard]] DeferredReply defer();
  // Upgrades the connection to a WebSocket, or replies 426 if that was not requested.
  void upgrade(UpgradeCallback on_upgrade);

  // Called by the protocol.
  [[nodiscard]] bool is_answered() const { return answered_; }
  [[nodiscard]] UpgradeCallback& get_upgrade_callback() { return on_upgrade_; }

 private:
  net::ReplyQueue& replies_;
  Framing framing_;
  bool can_upgrade_;
  bool answered_ = false;
  UpgradeCallback on_upgrade_;
};

}  // namespace allot::http
