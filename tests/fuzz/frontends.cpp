
#include <format>

#include "agent/frontend/http/http_frontend.h"
#include "agent/frontend/resp/resp_frontend.h"
#include "tests/fuzz/fuzz_target.h"
#include "tests/fuzz/offline_agent.h"

namespace allot::fuzz {
namespace {

bool fuzz_http(std::string_view input) {
  static OfflineAgent offline_agent;
  static agent::api::HttpFrontend frontend(offline_agent.get_runtime(),
                                           offline_agent.get_listeners(), 1);
  const std::string sent = feed_protocol(frontend.make_protocol_factory(), input);
  require_true(sent.empty() || sent.starts_with("HTTP/1.1 "), "a reply is HTTP");
  require_true(!sent.starts_with("HTTP/1.1 500"), "no request is an internal error");
  return !sent.empty() && !sent.starts_with("HTTP/1.1 400");
}

std::string make_get_request(std::string_view target, std::string_view headers = {}) {
  return std::format("GET {} HTTP/1.1\r\nHost: a\r\n{}\r\n", target, headers);
}

std::string make_post_request(std::string_view path, std::string_view body) {
  return std::format("POST {} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{}", path, body.size(), body);
}

SeedCorpus make_http_seeds() {
  return {
      make_get_request("/v1/check?budget=api&key=a+%C3%A9&cost=2&tier=pro&keep=1") +
          make_get_request("/readyz"),
      make_get_request("/v1/check?budget=huge&cost=1e15&peek=true") +
          make_get_request("/v1/check?budget=month&wait_ms=5"),
      make_get_request("/v1/gate/api,window/x?%",
                       "X-Forwarded-For: 192.0.2.7:80, [2001:db8::1]:4, ::1\r\n"),
      make_get_request("/v1/gate/local,api", "X-Forwarded-For: 64:ff9b:1::1.2.3.4\r\nX-Key: " +
                                                 std::string(600, 'k') + "\r\n"),
      make_get_request("/v1/gate/local", "X-Key: k\r\nAllot-Token: t\r\nConnection: close\r\n"),
      make_post_request("/v1/check",
                        R"({"checks":[{"budget":"api","key":"\u00e9"},{"budget":"once","cost":3}],)"
                        R"("reserve":true,"hold_ms":1000})"),
      make_post_request("/v1/settle", R"({"ticket":"00ff","costs":{"api":5200,"once":0}})"),
      make_post_request("/v1/charge", R"({"budget":"huge","cost":1000000000000000,"id":"x"})"),
      "POST /v1/check HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n"
      "5;x=y\r\n{\"bud\r\nb\r\nget\":\"log\"}\r\n0\r\nTrailer: t\r\n\r\n",
  };
}

// Requires every line of `sent` to start a RESP value or to be inside a bulk string.
void require_resp_framing(std::string_view sent) {
  while (!sent.empty()) {
    const std::size_t end = sent.find_first_of("\r\n");
    require_true(end != std::string_view::npos && sent.substr(end).starts_with("\r\n"),
                 "lines end");
    require_true(std::string_view("+-:$*%").contains(sent[0]), "a line is typed");
    const bool bulk = sent[0] == '$';
    sent = sent.substr(end + 2 + (bulk ? std::stoul(std::string(sent.substr(1, end))) + 2 : 0));
  }
}

bool fuzz_resp(std::string_view input) {
  static OfflineAgent offline_agent;
  static agent::resp::RespFrontend frontend(offline_agent.get_runtime(),
                                            offline_agent.get_listeners());
  const std::string sent = feed_protocol(frontend.make_protocol_factory(), input);
  require_resp_framing(sent);
  return !sent.empty() && sent[0] != '-';
}

SeedCorpus make_resp_seeds() {
  return {
      "*4\r\n$5\r\nCHECK\r\n$3\r\napi\r\n$1\r\nk\r\n$2\r\n12\r\n*1\r\n$4\r\nPING\r\n*0\r\n",
      "check api \"a \\x00\\n\\\"\" 1e3\r\n\ncheck local 'it\\'s'\ncheck jobs\nCHECK huge '' 9\n",
      "HELLO 3 AUTH default token SETNAME me\r\nAUTH token\r\nINFO server\r\nPING hi\r\nQUIT\r\n",
  };
}

}  // namespace

const FuzzTarget kHttpTarget{"http", fuzz_http, make_http_seeds};
const FuzzTarget kRespTarget{"resp", fuzz_resp, make_resp_seeds};

}  // namespace allot::fuzz
