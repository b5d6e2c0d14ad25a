#include "common/http/exchange.h"

#include <fmt/format.h>

#include <array>
#include <boost/beast/http/status.hpp>
#include <nlohmann/json.hpp>

#include "common/http/problem.h"

namespace allot::http {
namespace {

// The caller reserves capacity once for the reply; std::string::append would check on each call.
template <class... Parts>
[[gnu::always_inline]] inline void append_parts(char*& next, const Parts&... parts) {
  ((next += std::string_view(parts).copy(next, std::string_view::npos)), ...);
}

std::string_view to_string_view(const fmt::format_int& number) {
  return {number.data(), number.size()};
}

std::string_view get_reason_phrase(int status) {
  return boost::beast::http::obsolete_reason(static_cast<boost::beast::http::status>(status));
}

// Appends the serialized `reply` to `out`.
void write_reply(std::string& out, const Reply& reply, Framing framing) {
  // The longest status line, and the fixed text of the other lines.
  constexpr std::size_t kMaxFixedBytes = 192;
  std::size_t max_size = kMaxFixedBytes + reply.content_type.size() + reply.body.size();
  for (const auto& [name, value] : reply.headers) max_size += name.size() + value.size() + 4;
  const std::size_t start = out.size();
  out.resize(start + max_size);
  char* next = out.data() + start;
  if (reply.status == 200) {
    append_parts(next, "HTTP/1.1 200 OK\r\n");
  } else {
    append_parts(next, "HTTP/1.1 ", to_string_view(fmt::format_int(reply.status)), " ",
                 get_reason_phrase(reply.status), "\r\n");
  }
  if (!framing.keep_alive) append_parts(next, "Connection: close\r\n");
  if (framing.keep_alive && framing.http_1_0) append_parts(next, "Connection: keep-alive\r\n");
  if (!reply.content_type.empty()) append_parts(next, "Content-Type: ", reply.content_type, "\r\n");
  for (const auto& [name, value] : reply.headers) append_parts(next, name, ": ", value, "\r\n");
  if (reply.status == 204 || reply.status == 304) {
    append_parts(next, "\r\n");
  } else {
    append_parts(next, "Content-Length: ", to_string_view(fmt::format_int(reply.body.size())),
                 "\r\n\r\n", framing.is_head ? std::string_view() : reply.body);
  }
  out.resize(next - out.data());
}

}  // namespace

std::string format_problem(int status, std::string_view detail, std::string_view code) {
  constexpr std::size_t kMaxDetailBytes = 2048;
  nlohmann::ordered_json body = {{"title", get_reason_phrase(status)},
                                 {"status", status},
                                 {"detail", detail.substr(0, kMaxDetailBytes)}};
  if (!code.empty()) body["code"] = code;
  return body.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

void Responder::send_problem(int status, std::string_view detail, std::span<const Header> headers,
                             std::string_view code) {
  send({status, kProblemJson, format_problem(status, detail, code), headers});
}

DeferredReply& DeferredReply::operator=(DeferredReply&& other) noexcept {
  fail_if_unanswered();
  slot_ = std::move(other.slot_);
  framing_ = other.framing_;
  return *this;
}

void DeferredReply::send(const Reply& reply) {
  slot_.complete([&](std::string& out) { write_reply(out, reply, framing_); });
}

std::string DeferredReply::prepare(const Reply& reply) const {
  std::string bytes;
  write_reply(bytes, reply, framing_);
  return bytes;
}

void DeferredReply::send_prepared(std::string bytes) {
  slot_.complete([&](std::string& out) { out.empty() ? out = std::move(bytes) : out += bytes; });
}

void DeferredReply::fail_if_unanswered() noexcept {
  if (slot_) send_problem(500, "the server dropped the request");
}

void Exchange::send(const Reply& reply) {
  if (std::exchange(answered_, true)) return;
  replies_.append([&](std::string& out) { write_reply(out, reply, framing_); });
}

DeferredReply Exchange::defer() {
  if (std::exchange(answered_, true)) return {};
  return {replies_.defer(), framing_};
}

void Exchange::upgrade(UpgradeCallback on_upgrade) {
  static constexpr std::array<Header, 2> kUpgradeHeaders{
      {{"Upgrade", "websocket"}, {"Sec-WebSocket-Version", "13"}}};
  if (!can_upgrade_)
    send_problem(426, "this path takes only a WebSocket, of version 13", kUpgradeHeaders);
  if (!std::exchange(answered_, true)) on_upgrade_ = std::move(on_upgrade);
}

}  // namespace allot::http
