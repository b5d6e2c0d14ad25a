#include "coordinator/ctl/api_connection.h"

#include <absl/strings/ascii.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <format>

#include "common/budget/serialization.h"
#include "common/process/clock.h"
#include "common/process/token_file.h"
#include "coordinator/api/problem.h"

namespace allot::ctl {

ApiConnection::ApiConnection(std::string role, const std::string& urls, const Arguments& arguments)
    : role_(std::move(role)), ca_file_(arguments.ca_file.value_or("")) {
  if (arguments.ca_file == "") throw std::invalid_argument("--ca-file: the value is empty");
  if (arguments.token_file == "") throw std::invalid_argument("--token-file: the value is empty");
  if (arguments.token_file) token_ = TokenFile(*arguments.token_file).get_first_token();
  try {
    urls_.append_range(net::Url::parse_list(urls));
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(std::format("--{}: {}", role_, error.what()));
  }
  if (urls_.size() > 1) select_ready_url();
}

std::unique_ptr<http::Client> ApiConnection::make_client(const net::Url& url) const {
  return std::make_unique<http::Client>(url,
                                        url.tls ? net::TlsContext::make_client(ca_file_) : nullptr);
}

// Moves the first ready URL to the front: a server that is stalled, or disconnected from etcd,
// still accepts connections. If none is ready, prefers one that responds, because it may still
// serve reads or report the error.
void ApiConnection::select_ready_url() {
  constexpr Duration kProbeTimeout = std::chrono::seconds(2);
  auto first_unresponsive = urls_.begin();
  for (auto url = urls_.begin(); url != urls_.end(); ++url) {
    const auto client = make_client(*url);
    try {
      const Request probe{.method = "GET", .target = "/readyz", .deadline = now() + kProbeTimeout};
      if (client->send(probe).status == 200) return std::iter_swap(urls_.begin(), url);
      std::iter_swap(first_unresponsive++, url);
    } catch (const std::runtime_error&) {
      continue;
    }
  }
}

Reply ApiConnection::send_with_failover(const Request& request) {
  const char* outcome_note =
      request.method == "GET" ? "" : "; it may or may not have acted on the request";
  for (;; urls_.pop_front(), client_.reset()) {
    const std::string server_name = std::format("the {} at {}", role_, urls_.front().to_string());
    if (!client_) client_ = make_client(urls_.front());
    try {
      return client_->send(request);
    } catch (const http::UnreachableError& error) {
      if (urls_.size() > 1) continue;
      throw std::runtime_error(std::format(
          "cannot reach {}: {}; is it running, and {} right?", server_name, error.what(),
          urls_.front().tls ? "are --" + role_ + " and --ca-file" : "is --" + role_));
    } catch (const http::TimeoutError& error) {
      throw std::runtime_error(
          std::format("{} timed out: {}{}", server_name, error.what(), outcome_note));
    } catch (const std::runtime_error& error) {
      // A TLS server closes a plain-text connection at once.
      throw std::runtime_error(
          std::format("no response from {}: {}{}{}", server_name, error.what(),
                      urls_.front().tls ? "" : "; if it serves TLS, use https://", outcome_note));
    }
  }
}

Reply ApiConnection::send_request(Request request, std::initializer_list<int> expected_statuses) {
  if (!token_.empty()) request.headers["Authorization"] = "Bearer " + token_;
  Reply reply = send_with_failover(request);
  if (reply.status / 100 != 2 && !std::ranges::contains(expected_statuses, reply.status))
    throw_reply_error(reply);
  return reply;
}

void ApiConnection::throw_reply_error(const Reply& reply) const {
  namespace api = coordinator::api;
  const std::string code = get_problem_field(reply, "code");
  std::string detail = get_problem_field(reply, "detail");
  const auto replace_remedy = [&](std::string_view remedy) {
    detail = std::format("{}; {}", detail.substr(0, detail.rfind(';')), remedy);
  };
  const std::string token_remedy =
      token_.empty() ? "give it with --token-file FILE" : "is --token-file the right one?";
  // An agent sends no code, and its only 404 for a check is an unknown budget.
  const bool is_agent_404 =
      role_ == "agent" && reply.status == 404 && code.empty() && !detail.empty();
  if (detail.empty()) detail = "that is not Allot's reply; does the URL name some other server?";
  if (code == api::kForceRequired.code) {
    replace_remedy("add --force to do it");
  } else if (code == api::kUsageUnverified.code) {
    replace_remedy("try again, or add --force");
  } else if (code == api::kKeyRequired.code) {
    replace_remedy("give --key K, or --all to refill every key");
  } else if (code == api::kTokenRequired.code || code == api::kPermissionDenied.code) {
    replace_remedy(token_remedy);
  } else if (reply.status == 401 || reply.status == 403) {
    detail += "; " + token_remedy;
  } else if (code == api::kBudgetNotFound.code || is_agent_404) {
    detail += "; `allotctl list` shows the existing budgets";
  }
  throw std::runtime_error(std::format("the {} answered {}: {}", role_, reply.status, detail));
}

Json ApiConnection::get_json(const std::string& target) {
  return parse_reply_json(send_request({"GET", target}));
}

std::generator<Json> ApiConnection::fetch_pages(std::string path) {
  std::optional<std::string> after;
  do {
    const std::string query = make_query({{"after", after}});
    Json page = get_json(path + query);
    const Json& next = page.at("next");
    after = next.is_null() ? std::nullopt : std::optional(next.get<std::string>());
    co_yield std::move(page);
  } while (after);
}

std::generator<Json> ApiConnection::fetch_items(std::string path, const char* field) {
  for (Json&& page : fetch_pages(std::move(path))) {
    for (Json& item : page.at(field)) co_yield std::move(item);
  }
}

Json parse_reply_json(const Reply& reply) {
  Json json = Json::parse(reply.body, nullptr, false);
  if (json.is_object()) return json;
  throw std::runtime_error("the reply is not Allot's; does the URL name some other server?");
}

std::string get_problem_field(const Reply& reply, const char* field) {
  const Json problem = Json::parse(reply.body, nullptr, false);
  return problem.contains(field) && problem[field].is_string() ? problem[field].get<std::string>()
                                                               : "";
}

std::string percent_encode(std::string_view text) {
  std::string encoded;
  for (const unsigned char c : text) {
    encoded += absl::ascii_isalnum(c) ? std::format("{:c}", c) : std::format("%{:02X}", c);
  }
  return encoded;
}

std::string make_budget_path(const std::string& budget) {
  validate_name(budget);
  return "/v1/budgets/" + budget;
}

std::string make_query(const std::map<std::string, std::optional<std::string>>& parameters) {
  std::string query;
  for (const auto& [name, value] : parameters) {
    if (value)
      query += std::format("{}{}={}", query.empty() ? '?' : '&', name, percent_encode(*value));
  }
  return query;
}

std::optional<std::string> to_flag_value(bool flag) {
  return flag ? std::optional<std::string>("true") : std::nullopt;
}

}  // namespace allot::ctl
