#pragma once

#include <nlohmann/json.hpp>

#include <map>
#include <string>

namespace allot::test {

using Json = nlohmann::json;
using Headers = std::multimap<std::string, std::string>;

struct ApiReply {
  int status = 0;
  Headers headers;  // Names are in lower case.
  std::string body;

  // Returns "" if the header is absent.
  [[nodiscard]] std::string get_header(const std::string& lower_case_name) const;
  [[nodiscard]] Json parse_json() const { return Json::parse(body); }
};

// An HTTP client of a loopback server. Each call opens a new connection, so calls may be
// concurrent, and throws if the connection fails.
struct ApiClient {
  int port = 0;
  std::string ca_file;  // If set, enables TLS with this as the only CA.
  std::string token;    // If set, is sent as a bearer token.

  ApiReply send_request(const std::string& method, const std::string& target,
                        const std::string& body = "", Headers headers = {}) const;
  ApiReply get(const std::string& target) const { return send_request("GET", target); }
  // Returns the sum of the series `name` whose labels contain `label`, such as budget="api".
  [[nodiscard]] double read_metric(const std::string& name, const std::string& label = "") const;
  // Sends `bytes` unchanged, and returns everything received until the server closes.
  [[nodiscard]] std::string send_raw_request(const std::string& bytes) const;
};

// Returns an unused loopback port, which stays reserved until this process exits.
int allocate_port();

}  // namespace allot::test
