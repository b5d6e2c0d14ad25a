#pragma once

#include <gmock/gmock.h>

#include "tests/support/server.h"

namespace allot::test {

// Matches an ApiReply that is an RFC 9457 problem with `status`, whose detail contains `text`.
MATCHER_P2(is_problem, status, text, "") {
  *result_listener << arg.status << ' ' << arg.body;
  return arg.status == status && arg.get_header("content-type") == "application/problem+json" &&
         arg.parse_json()["detail"].template get<std::string>().contains(text);
}

// A coordinator with no agents, not yet started.
class CoordinatorTest : public testing::Test {
 protected:
  ApiReply put_resource(const std::string& path, const std::string& body = R"({"limit": 1})",
                        const Headers& headers = {}) {
    return server_.send_request("PUT", "/v1/budgets/" + path, body, headers);
  }
  ApiReply get_resource(const std::string& path) { return server_.get("/v1/budgets/" + path); }
  void add_flags(const StringList& flags) {
    server_.flags.insert(server_.flags.end(), flags.begin(), flags.end());
  }
  void expect_startup_failure(const std::string& expected_error) {
    EXPECT_THROW(server_.start(), std::runtime_error);
    EXPECT_EQ(server_.get_process().wait_for_exit(), 1);
    EXPECT_THAT(server_.read_log(), testing::HasSubstr(expected_error));
  }

  TempDir directory_;
  Server server_{"allot-coordinator", {"--data", directory_.get_path("data")}};
};

}  // namespace allot::test
