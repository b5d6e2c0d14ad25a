#pragma once

#include <deque>
#include <generator>

#include "common/http/client.h"
#include "coordinator/ctl/arguments.h"
#include "coordinator/ctl/terminal.h"

namespace allot::ctl {

using Headers = http::Client::Headers;
using Request = http::Client::Request;
using Reply = http::Client::Reply;

// An HTTP connection to a coordinator or an agent, with failover between URLs. Failures throw a
// std::exception with the cause and remedy. Not thread-safe.
class ApiConnection {
 public:
  static ApiConnection open_coordinator(const Arguments& arguments) {
    return {"coordinator", arguments.coordinator_urls, arguments};
  }
  static ApiConnection open_agent(const Arguments& arguments) {
    return {"agent", arguments.agent_url, arguments};
  }

  // Throws unless the status is 2xx, or one of `expected_statuses`.
  Reply send_request(Request request, std::initializer_list<int> expected_statuses = {});
  Json get_json(const std::string& target);
  // Lazily fetches each page of the list at `path`. The connection must outlive the generator.
  std::generator<Json> fetch_pages(std::string path);
  // Like fetch_pages, but yields the elements of each page's array `field`.
  std::generator<Json> fetch_items(std::string path, const char* field);

  // Throws the problem in `reply`, with a remedy in terms of allotctl's flags.
  [[noreturn]] void throw_reply_error(const Reply& reply) const;

 private:
  ApiConnection(std::string role, const std::string& urls, const Arguments& arguments);
  [[nodiscard]] std::unique_ptr<http::Client> make_client(const net::Url& url) const;
  void select_ready_url();
  Reply send_with_failover(const Request& request);

  std::string role_;
  std::deque<net::Url> urls_;  // The front one is in use.
  std::string token_;
  std::string ca_file_;
  std::unique_ptr<http::Client> client_;
};

// Prints `json` with --json, and otherwise `text`.
inline void print_result(const Arguments& arguments, const Json& json, std::string_view text) {
  arguments.json ? print_json(json) : print_line(text);
}

// Throws unless the body is a JSON object.
Json parse_reply_json(const Reply& reply);
// Returns the string `field` of a problem reply, or "". Agents and release 0.2.0 send no `code`.
std::string get_problem_field(const Reply& reply, const char* field);

std::string percent_encode(std::string_view text);
// Throws if `budget` is not a valid name.
std::string make_budget_path(const std::string& budget);
// Builds "?name=value&..." from the parameters that have a value, or "" if none has.
std::string make_query(const std::map<std::string, std::optional<std::string>>& parameters);
std::optional<std::string> to_flag_value(bool flag);

}  // namespace allot::ctl
