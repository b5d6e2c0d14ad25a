// The handlers of budgets and overrides.

#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <format>

#include "common/budget/serialization.h"
#include "common/http/request.h"
#include "common/process/log.h"
#include "common/wire/shard.h"
#include "coordinator/api/handlers.h"
#include "coordinator/api/json_responses.h"

namespace allot::coordinator::api {
namespace {

using EtagList = std::vector<std::string>;

// Our ETags contain no comma or space, so splitting a foreign one at those is harmless.
std::optional<EtagList> parse_etags(const http::Request& request, std::string_view header) {
  constexpr std::size_t kMaxTags = 64;
  if (request.get_header(header).count == 0) return std::nullopt;
  EtagList tags;
  request.for_each_header(header, [&](std::string_view line) {
    const EtagList line_tags =
        absl::StrSplit(std::string(line), absl::ByAnyChar(", \t"), absl::SkipEmpty());
    tags.append_range(line_tags);
  });
  if (tags.size() > kMaxTags) {
    throw Problem(kInvalidRequest, "{} may list at most {} tags", header, kMaxTags);
  }
  return tags;
}

bool matches_etag(const EtagList& tags, const std::string& etag) {
  return std::ranges::any_of(tags,
                             [&](const std::string& tag) { return tag == etag || tag == "*"; });
}

// The If-Match and If-None-Match headers of a request.
class Preconditions {
 public:
  explicit Preconditions(const http::Request& request)
      : if_match_(parse_etags(request, "If-Match")),
        if_none_match_(parse_etags(request, "If-None-Match")) {}

  // Throws kPreconditionFailed. `etag` is nullopt if the resource does not exist.
  void check_etag(const std::optional<std::string>& etag) const {
    if (if_match_ && !etag)
      throw Problem(kPreconditionFailed, "If-Match failed: it does not exist");
    if (!etag) return;
    if (if_match_ && !matches_etag(*if_match_, *etag)) {
      throw Problem(kPreconditionFailed, "If-Match failed: its ETag is now {}", *etag);
    }
    if (if_none_match_ &&
        (matches_etag(*if_none_match_, *etag) || matches_etag(*if_none_match_, "W/" + *etag))) {
      throw Problem(kPreconditionFailed, "If-None-Match failed: it exists, with the ETag {}",
                    *etag);
    }
  }

 private:
  std::optional<EtagList> if_match_;
  std::optional<EtagList> if_none_match_;
};

struct PlannedChange {
  CatalogOperation operation;
  std::string log_summary;
  // Runs after the commit. If it is empty, the reply is a 204.
  std::function<void(const Catalog&, http::Responder&)> send_response;
};

// Validates a request against the catalog when it reaches the head of the queue, and again after a
// conflict with a peer. Throws to reject it.
using ChangePlanner = std::move_only_function<PlannedChange(const Catalog&)>;

// One change, from its arrival through the runtime's queue to the reply after its commit.
class HttpCatalogRequest final : public CatalogRequest {
 public:
  HttpCatalogRequest(RequestContext& context, ChangePlanner planner)
      : budget_name_(context.name),
        peer_address_(context.request.peer_ip),
        planner_(std::move(planner)),
        reply_(context.exchange.defer()) {}

  std::vector<CatalogOperation> plan_operations(const Catalog& catalog) override {
    std::vector<CatalogOperation> operations;
    with_problem_response(reply_, [&] {
      change_ = planner_(catalog);
      operations.push_back(std::move(change_.operation));
    });
    return operations;
  }

  void handle_commit(const Catalog& catalog) override {
    spdlog::info("budget {}: {}, by {}", budget_name_, change_.log_summary,
                 format_client_name(peer_address_));
    change_.send_response ? change_.send_response(catalog, reply_) : reply_.send({.status = 204});
  }

  void handle_failure(const Failure& failure) override {
    send_problem(reply_, kUnavailable, failure.format_message("the change", "made"));
  }

 private:
  std::string budget_name_;
  std::string peer_address_;
  ChangePlanner planner_;
  PlannedChange change_;
  http::DeferredReply reply_;
};

void submit_change(RequestContext& context, ChangePlanner planner) {
  if (!context.runtime.has_capacity())
    throw Problem(kOverloaded, "{} changes are already waiting; try again",
                  kMaxQueuedCatalogRequests);
  context.runtime.submit_request(std::make_unique<HttpCatalogRequest>(context, std::move(planner)));
}

std::string compute_etag(const BudgetState& budget_state) {
  return std::format("\"{}\"", budget_state.get_generation());
}

std::string compute_etag(const LimitSpec& limit_spec) {
  return std::format("\"{:x}\"", hash_bytes(to_json(limit_spec), 0));
}

void send_budget(http::Responder& reply, const BudgetState& budget_state, int status) {
  send_json(reply, to_json(budget_state.get_budget()), compute_etag(budget_state), status);
}

const LimitSpec& require_override(const BudgetState& budget_state, const std::string& key) {
  const auto found = budget_state.overrides.find(key);
  if (found != budget_state.overrides.end()) return found->second;
  throw Problem(kOverrideNotFound, "the key {} has no override", quote_untrusted(key));
}

}  // namespace

void list_budgets(RequestContext& context) {
  const std::string after = context.parameters.find("after").value_or("");
  send_json(context.exchange, serialize_budgets_page(context.get_catalog(), after));
}

void get_budget(RequestContext& context) {
  send_budget(context.exchange, require_budget(context.get_catalog(), context.name), 200);
}

void put_budget(RequestContext& context) {
  const Preconditions preconditions(context.request);
  const Budget budget = parse_budget_json(context.name, context.request.body);
  const bool force = context.parameters.get_flag("force");
  submit_change(context, [=, name = context.name](const Catalog& catalog) -> PlannedChange {
    const BudgetState* existing = catalog.find(name);
    const bool is_new = existing == nullptr;
    preconditions.check_etag(is_new ? std::nullopt : std::optional(compute_etag(*existing)));
    if (is_new && catalog.get_budgets().size() >= kMaxBudgets)
      throw Problem(kCatalogFull, "there are already {} budgets, the maximum", kMaxBudgets);
    if (!is_new && !force) require_same_buckets(existing->get_budget(), budget);
    return {PutBudget{budget}, (is_new ? "created as " : "saved as ") + to_json(budget),
            [name, is_new](const Catalog& committed, http::Responder& reply) {
              send_budget(reply, require_budget(committed, name), is_new ? 201 : 200);
            }};
  });
}

void delete_budget(RequestContext& context) {
  const Preconditions preconditions(context.request);
  submit_change(context, [=, name = context.name](const Catalog& catalog) -> PlannedChange {
    preconditions.check_etag(compute_etag(require_budget(catalog, name)));
    return {DeleteBudget{name}, "deleted"};
  });
}

void reset_budget(RequestContext& context) {
  const Preconditions preconditions(context.request);
  const std::optional<std::string> key = context.parameters.get_key();
  const bool all_keys = context.parameters.get_flag("all");
  if (key && all_keys) throw Problem(kInvalidRequest, "give either key or all=true, not both");
  submit_change(context, [=, name = context.name](const Catalog& catalog) -> PlannedChange {
    const BudgetState& budget_state = require_budget(catalog, name);
    const bool per_key = budget_state.get_budget().per_key;
    if (per_key && !key && !all_keys) {
      throw Problem(kKeyRequired,
                    "this budget is per_key; give ?key=K, or ?all=true to refill every key");
    }
    if (!per_key && key) {
      throw Problem(kInvalidRequest,
                    "this budget has one bucket for all keys: leave out key to refill it");
    }
    preconditions.check_etag(compute_etag(budget_state));
    return {ResetBuckets{name, key}, key ? "reset the key " + quote_untrusted(*key) : "reset"};
  });
}

void list_overrides(RequestContext& context) {
  const BudgetState& budget_state = require_budget(context.get_catalog(), context.name);
  const std::string cursor = context.parameters.find("after").value_or("");
  std::string scratch;
  const auto after = http::decode_path_segment(cursor, scratch);
  if (!after) throw Problem(kInvalidRequest, "after must be the `next` of the previous page");
  send_json(context.exchange,
            serialize_overrides_page(budget_state.overrides, std::string(*after)));
}

void get_override(RequestContext& context) {
  const LimitSpec& limit_spec =
      require_override(require_budget(context.get_catalog(), context.name), context.key);
  send_json(context.exchange, to_json(limit_spec), compute_etag(limit_spec));
}

void put_override(RequestContext& context) {
  const Preconditions preconditions(context.request);
  const std::string body = to_json(parse_limit_spec_json(context.request.body));
  submit_change(context, [=, name = context.name, key = context.key](const Catalog& catalog) {
    const BudgetState& budget_state = require_budget(catalog, name);
    // Validated here, because earlier requests in the queue may have changed the budget.
    LimitSpec limit_spec = parse_override_json(budget_state.get_budget(), body);
    limit_spec.source = OverrideSource::kApi;
    const bool is_new = !budget_state.overrides.contains(key);
    preconditions.check_etag(
        is_new ? std::nullopt : std::optional(compute_etag(require_override(budget_state, key))));
    if (is_new && budget_state.overrides.size() >= kMaxOverrides)
      throw Problem(kCatalogFull, "the budget has {} overrides, the maximum", kMaxOverrides);
    return PlannedChange{
        OverrideDelta{name, key, limit_spec},
        std::format("set the override of {} to {}", quote_untrusted(key), to_json(limit_spec)),
        [limit_spec, is_new](const Catalog& /*committed*/, http::Responder& reply) {
          send_json(reply, to_json(limit_spec), compute_etag(limit_spec), is_new ? 201 : 200);
        }};
  });
}

void delete_override(RequestContext& context) {
  const Preconditions preconditions(context.request);
  submit_change(context, [=, name = context.name, key = context.key](const Catalog& catalog) {
    preconditions.check_etag(compute_etag(require_override(require_budget(catalog, name), key)));
    return PlannedChange{OverrideDelta{name, key, std::nullopt},
                         "deleted the override of " + quote_untrusted(key)};
  });
}

}  // namespace allot::coordinator::api
