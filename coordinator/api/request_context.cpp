#include "coordinator/api/request_context.h"

#include <algorithm>
#include <format>

#include "common/budget/serialization.h"
#include "common/http/request.h"
#include "common/process/log.h"

namespace allot::coordinator::api {

QueryParameters::QueryParameters(std::string_view query,
                                 std::span<const std::string_view> allowed_names) {
  std::string scratch;
  http::Query parser(query, scratch);
  while (const auto parameter = parser.read_next()) {
    const auto reject = [&](std::string_view reason) {
      throw Problem(kInvalidRequest, "the parameter {} {}", quote_untrusted(parameter->name),
                    reason);
    };
    if (parameter->name.empty() || !std::ranges::contains(allowed_names, parameter->name))
      reject("is unknown here");
    if (parameter->malformed) reject("has a malformed % escape");
    if (!values_.emplace(parameter->name, parameter->value).second) reject("is repeated");
  }
}

std::optional<std::string> QueryParameters::find(std::string_view name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

bool QueryParameters::get_flag(std::string_view name) const {
  const std::string value = find(name).value_or("false");
  if (http::equals_ignore_case(value, "true")) return true;
  if (http::equals_ignore_case(value, "false")) return false;
  throw Problem(kInvalidRequest, "{} must be true or false, not {}", name, quote_untrusted(value));
}

std::optional<std::string> QueryParameters::get_key() const {
  auto value = find("key");
  if (value) validate_key(*value);
  return value;
}

const BudgetState& require_budget(const Catalog& catalog, std::string_view name) {
  const BudgetState* budget_state = catalog.find(name);
  if (budget_state == nullptr)
    throw Problem(kBudgetNotFound, "there is no budget {}", quote_untrusted(name));
  return *budget_state;
}

void require_same_buckets(const Budget& before, const Budget& after) {
  if (before.kind == after.kind && before.per_key == after.per_key) return;
  throw Problem(kForceRequired,
                "changing {} of {} discards recorded usage; add ?force=true to do it",
                before.kind == after.kind ? "per_key" : "kind", after.name);
}

void send_json(http::Responder& reply, std::string_view body, std::string_view etag, int status) {
  const std::array headers{http::Header{"ETag", etag}};
  reply.send({status, http::kJson, std::format("{}\n", body),
              std::span(headers).first(etag.empty() ? 0 : 1)});
}

void send_problem(http::Responder& reply, ProblemType type, std::string_view detail,
                  std::span<const http::Header> headers) {
  reply.send_problem(type.status, detail, headers, type.code);
}

void with_problem_response(http::Responder& reply, std::function_ref<void()> action) {
  static constexpr std::array kChallenge{http::Header{"WWW-Authenticate", "Bearer"}};
  try {
    action();
  } catch (const Problem& problem) {
    send_problem(reply, problem.get_type(), problem.what(),
                 std::span(kChallenge).first(problem.get_type().status == 401 ? 1 : 0));
  } catch (const InvalidInput& error) {
    send_problem(reply, kInvalidRequest, error.what());
  }
}

}  // namespace allot::coordinator::api
