#include "tests/support/api_client.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <netinet/in.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <format>

#include "tests/support/process.h"

namespace allot::test {
namespace {

using BioStream = std::unique_ptr<BIO, decltype(&BIO_free_all)>;

BIO* make_tls_filter(const std::string& ca_file) {
  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  SSL_CTX_load_verify_file(context.get(), ca_file.c_str());
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  return BIO_new_ssl(context.get(), 1);
}

BioStream open_stream(const ApiClient& server) {
  std::signal(SIGPIPE, SIG_IGN);
  BioStream stream(BIO_new_connect(std::format("127.0.0.1:{}", server.port).c_str()), BIO_free_all);
  if (BIO_do_connect(stream.get()) != 1) throw std::runtime_error("cannot connect");
  const timeval timeout{.tv_sec = kTestTimeout.count()};
  const auto socket = static_cast<int>(BIO_get_fd(stream.get(), nullptr));
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  if (!server.ca_file.empty())
    stream.reset(BIO_push(make_tls_filter(server.ca_file), stream.release()));
  return stream;
}

ApiReply parse_response(const std::string& bytes) {
  const std::size_t end = bytes.find("\r\n\r\n");
  if (!bytes.starts_with("HTTP/1.") || end == std::string::npos) {
    throw std::runtime_error("not an HTTP reply: " + bytes);
  }
  ApiReply response{.status = std::stoi(bytes.substr(9, 3)), .body = bytes.substr(end + 4)};
  const StringList lines = absl::StrSplit(bytes.substr(0, end), "\r\n");
  for (std::size_t i = 1; i < lines.size(); ++i) {
    const std::pair<std::string, std::string> field =
        absl::StrSplit(lines[i], absl::MaxSplits(": ", 1));
    response.headers.emplace(absl::AsciiStrToLower(field.first), field.second);
  }
  return response;
}

}  // namespace

std::string ApiReply::get_header(const std::string& lower_case_name) const {
  const auto found = headers.find(lower_case_name);
  return found == headers.end() ? "" : found->second;
}

std::string ApiClient::send_raw_request(const std::string& bytes) const {
  const BioStream stream = open_stream(*this);
  BIO_write(stream.get(), bytes.data(), static_cast<int>(bytes.size()));
  std::string reply;
  std::array<char, 16384> buffer{};
  for (std::size_t count = 0;
       BIO_read_ex(stream.get(), buffer.data(), buffer.size(), &count) == 1;) {
    reply.append(buffer.data(), count);
  }
  return reply;
}

ApiReply ApiClient::send_request(const std::string& method, const std::string& target,
                                 const std::string& body, Headers headers) const {
  if (!headers.contains("Host")) headers.emplace("Host", std::format("127.0.0.1:{}", port));
  if (!token.empty()) headers.emplace("Authorization", "Bearer " + token);
  std::string request = std::format("{} {} HTTP/1.1\r\nConnection: close\r\n", method, target);
  for (const auto& [name, value] : headers) request += std::format("{}: {}\r\n", name, value);
  request += std::format("Content-Length: {}\r\n\r\n{}", body.size(), body);
  return parse_response(send_raw_request(request));
}

double ApiClient::read_metric(const std::string& name, const std::string& label) const {
  double sum = 0;
  for (const std::string& line : StringList(absl::StrSplit(get("/metrics").body, '\n'))) {
    const bool named = line.starts_with(name + ' ') || line.starts_with(name + '{');
    if (named && line.contains(label)) sum += std::stod(line.substr(line.rfind(' ')));
  }
  return sum;
}

// The socket stays bound and never listens. That reserves the port, also while a server restarts,
// and a server that sets SO_REUSEADDR can still bind it.
int allocate_port() {
  const int reserving_socket = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int on = 1;
  if (bind(reserving_socket, generic, size) != 0 ||
      getsockname(reserving_socket, generic, &size) != 0 ||
      setsockopt(reserving_socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0) {
    throw std::system_error(errno, std::generic_category(), "no free port");
  }
  return ntohs(address.sin_port);
}

}  // namespace allot::test
