#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/net/address.h"
#include "common/net/unique_fd.h"

namespace allot::test {

struct HttpRequest {
  std::string method = "GET";
  std::string target = "/";
  std::string body;
  std::vector<std::string> headers;  // each like "Name: value"; Host defaults to localhost

  [[nodiscard]] std::string to_bytes() const;
};

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string body;

  // Returns "" if the header is absent.
  [[nodiscard]] std::string get_header(const std::string& lower_case_name) const;
};

// One blocking connection, TCP or unix, that shares no HTTP code with the server. Every failure,
// including the 20 s I/O timeout, throws std::runtime_error. Not thread-safe.
class RawClient {
 public:
  explicit RawClient(const net::Address& address);

  HttpResponse send_request(const HttpRequest& request);
  HttpResponse get(const std::string& target) { return send_request({.target = target}); }

  // For pipelined or malformed requests: send raw `bytes`, then read each response.
  void send_bytes(std::string_view bytes);
  HttpResponse read_response(bool after_head_request = false);
  // Blocks until `count` bytes have arrived, and returns them.
  std::string read_bytes(std::size_t count);

  void shutdown_write();
  // Waits for the server to close, and returns what was left to read. A reset throws.
  std::string read_to_end();

 private:
  bool try_read_chunk();
  void read_chunk();

  net::UniqueFd socket_;
  std::string receive_buffer_;
};

}  // namespace allot::test
