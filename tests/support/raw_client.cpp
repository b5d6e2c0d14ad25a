#include "tests/support/raw_client.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <format>
#include <memory>
#include <system_error>

namespace allot::test {
namespace {

void check_system_call(bool succeeded, const char* call_name) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call_name);
}

net::UniqueFd connect_socket(const sockaddr* address, socklen_t size) {
  constexpr timeval kSocketTimeout{.tv_sec = 20};
  constexpr int kOn = 1;
  net::UniqueFd socket(::socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &kSocketTimeout, sizeof kSocketTimeout);
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &kSocketTimeout, sizeof kSocketTimeout);
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &kOn, sizeof kOn);
  check_system_call(::connect(socket.get(), address, size) == 0, "connect");
  return socket;
}

net::UniqueFd connect_unix(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return connect_socket(reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

net::UniqueFd connect_tcp(const net::Address& address) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found) !=
      0) {
    throw std::runtime_error("cannot resolve " + address.host);
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  return connect_socket(found->ai_addr, found->ai_addrlen);
}

HttpResponse parse_head(const std::string& head) {
  if (!head.starts_with("HTTP/1.1 ")) throw std::runtime_error("not a response: " + head);
  HttpResponse response{.status = std::stoi(head.substr(head.find(' ')))};
  for (const auto line : absl::StrSplit(head, "\r\n")) {
    const std::pair<std::string, std::string> field = absl::StrSplit(line, absl::MaxSplits(':', 1));
    const std::string value(absl::StripAsciiWhitespace(field.second));
    if (!value.empty()) response.headers[absl::AsciiStrToLower(field.first)] = value;
  }
  return response;
}

}  // namespace

std::string HttpRequest::to_bytes() const {
  std::string head = std::format("{} {} HTTP/1.1\r\n", method, target);
  const auto is_host = [](const std::string& line) { return line.starts_with("Host:"); };
  if (std::ranges::none_of(headers, is_host)) head += "Host: localhost\r\n";
  for (const std::string& line : headers) head += line + "\r\n";
  if (!body.empty()) head += std::format("Content-Length: {}\r\n", body.size());
  return head + "\r\n" + body;
}

std::string HttpResponse::get_header(const std::string& lower_case_name) const {
  const auto found = headers.find(lower_case_name);
  return found == headers.end() ? "" : found->second;
}

RawClient::RawClient(const net::Address& address)
    : socket_(address.is_unix() ? connect_unix(address.path) : connect_tcp(address)) {}

HttpResponse RawClient::send_request(const HttpRequest& request) {
  send_bytes(request.to_bytes());
  return read_response(request.method == "HEAD");
}

void RawClient::send_bytes(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    check_system_call(sent >= 0 || errno == EINTR, "send");
    if (sent > 0) bytes.remove_prefix(sent);
  }
}

HttpResponse RawClient::read_response(bool after_head_request) {
  constexpr std::string_view kEndOfHead = "\r\n\r\n";
  while (!receive_buffer_.contains(kEndOfHead)) read_chunk();
  HttpResponse response =
      parse_head(read_bytes(receive_buffer_.find(kEndOfHead) + kEndOfHead.size()));
  const std::string length = response.get_header("content-length");
  if (!length.empty() && !after_head_request) response.body = read_bytes(std::stoul(length));
  return response;
}

void RawClient::shutdown_write() {
  check_system_call(shutdown(socket_.get(), SHUT_WR) == 0, "shutdown");
}

std::string RawClient::read_to_end() {
  while (try_read_chunk()) {
  }
  return read_bytes(receive_buffer_.size());
}

bool RawClient::try_read_chunk() {
  std::array<char, 16384> block{};
  const ssize_t count = recv(socket_.get(), block.data(), block.size(), 0);
  check_system_call(count >= 0 || errno == EINTR, "receive");
  if (count > 0) receive_buffer_.append(block.data(), count);
  return count != 0;
}

void RawClient::read_chunk() {
  if (!try_read_chunk()) throw std::runtime_error("the server closed the connection");
}

std::string RawClient::read_bytes(std::size_t count) {
  while (receive_buffer_.size() < count) read_chunk();
  std::string bytes = receive_buffer_.substr(0, count);
  receive_buffer_.erase(0, count);
  return bytes;
}

}  // namespace allot::test
