#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>

#include "common/http/exchange.h"
#include "common/http/request.h"
#include "coordinator/api/problem.h"
#include "coordinator/runtime/coordinator_runtime.h"

namespace allot::coordinator::api {

// The maximum number of items in one page of a list.
inline constexpr std::size_t kMaxPageItems = 1000;

// The decoded query string. Invalid input throws a Problem.
class QueryParameters {
 public:
  // Rejects a parameter that is repeated or not in `allowed_names`, whose empty elements are
  // padding.
  QueryParameters(std::string_view query, std::span<const std::string_view> allowed_names);

  [[nodiscard]] std::optional<std::string> find(std::string_view name) const;
  [[nodiscard]] bool get_flag(std::string_view name) const;
  // Returns the validated `key` parameter, if present.
  [[nodiscard]] std::optional<std::string> get_key() const;

 private:
  std::map<std::string, std::string, std::less<>> values_;
};

class ClusterQueryExecutor;

// A routed request. Its handler replies, or throws a Problem or InvalidInput.
struct RequestContext {
  const http::Request& request;
  http::Exchange& exchange;
  CoordinatorRuntime& runtime;
  ClusterQueryExecutor& query_executor;
  // `name` and `key` are the decoded and validated path segments, or empty if the route has none.
  std::string name;
  std::string key;
  QueryParameters parameters;

  [[nodiscard]] const Catalog& get_catalog() const { return runtime.get_core().get_catalog(); }
  void require_not_stopping() const {
    if (runtime.is_stopping()) throw Problem(kUnavailable, "the coordinator is stopping");
  }
};

// Throws kBudgetNotFound if `catalog` has no budget `name`.
const BudgetState& require_budget(const Catalog& catalog, std::string_view name);

// Throws kForceRequired if the change would reinitialize every bucket of the budget.
void require_same_buckets(const Budget& before, const Budget& after);

// Names the client at `peer_address` in the log.
inline std::string format_client_name(const std::string& peer_address) {
  return peer_address.empty() ? "a local client" : peer_address;
}

// Omits the ETag header if `etag` is empty.
void send_json(http::Responder& reply, std::string_view body, std::string_view etag = {},
               int status = 200);
void send_problem(http::Responder& reply, ProblemType type, std::string_view detail,
                  std::span<const http::Header> headers = {});
// Runs `action`. If it throws a Problem or an InvalidInput, sends that as the reply.
void with_problem_response(http::Responder& reply, std::function_ref<void()> action);

}  // namespace allot::coordinator::api
