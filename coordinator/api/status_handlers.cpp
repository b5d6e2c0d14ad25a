// The handlers of usage, agents, backups, health and static files.

#include <absl/strings/numbers.h>

#include <algorithm>
#include <format>

#include "common/process/log.h"
#include "coordinator/api/cluster_query_executor.h"
#include "coordinator/api/handlers.h"
#include "coordinator/api/json_responses.h"
#include "coordinator/dashboard/embedded_file.h"

namespace allot::coordinator::api {
namespace {

constexpr std::string_view kOpenApiDocument =
#include "openapi.inc"
    ;

// With Trusted Types required and no policy allowed, the browser turns no string into markup.
constexpr auto kDashboardHeaders = std::to_array<http::Header>({
    {"Content-Security-Policy",
     "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
     "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
     "require-trusted-types-for 'script'; trusted-types 'none'"},
    {"X-Content-Type-Options", "nosniff"},
    {"Referrer-Policy", "same-origin"},
    {"Cache-Control", "no-cache"},
});

std::string_view get_content_type(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  return name.ends_with(".svg") ? "image/svg+xml" : "text/html; charset=utf-8";
}

struct UsageQuery {
  std::string budget;
  std::optional<std::string> key;
  std::optional<std::string> tier;
};

// Returns nullopt if `query` requests the top keys. Throws a Problem if it is invalid for `budget`.
std::optional<std::string> resolve_bucket_key(const Budget& budget, const UsageQuery& query) {
  if (query.tier && !query.tier->empty() && !budget.tiers.contains(*query.tier)) {
    throw Problem(kInvalidRequest, "the budget has no tier {}", quote_untrusted(*query.tier));
  }
  if (!budget.per_key) return "";
  if (query.tier && !query.key)
    throw Problem(kInvalidRequest, "tier needs a key, because this budget is per_key");
  return query.key;
}

std::string serialize_local_usage(CoordinatorRuntime& runtime, const UsageQuery& query,
                                  ShardSet served_shards) {
  const BudgetState& budget_state = require_budget(runtime.get_core().get_catalog(), query.budget);
  const auto key = resolve_bucket_key(budget_state.get_budget(), query);
  if (!key) return serialize_top_keys(budget_state, runtime.get_top_keys(budget_state));
  if (!served_shards.contains(budget_state.get_shard(*key)))
    return serialize_usage(budget_state, std::nullopt);
  return serialize_usage(budget_state, runtime.get_usage(budget_state, *key, query.tier));
}

std::optional<BackupManager::Cursor> parse_backup_cursor(const QueryParameters& parameters) {
  const auto text = parameters.find("after");
  if (!text) return std::nullopt;
  BackupManager::Cursor cursor = 0;
  if (absl::SimpleAtoi(*text, &cursor)) return cursor;
  throw Problem(kInvalidRequest, "after must be the Allot-Next header of the previous chunk");
}

void send_backup_chunk(http::Responder& reply, const CoordinatorRuntime::BackupResult& result) {
  if (result.error) return send_problem(reply, kUnavailable, *result.error);
  if (!result.chunk) {
    return send_problem(reply, kBackupExpired,
                        "this backup fell too far behind or was displaced; start another");
  }
  const std::string next = std::to_string(result.chunk->next_cursor.value_or(0));
  const std::array headers{http::Header{"Allot-Next", next}};
  reply.send({200, "application/octet-stream", result.chunk->bytes,
              std::span(headers).first(result.chunk->next_cursor ? 1 : 0)});
}

}  // namespace

// The dashboard's files contain no data, so their routes need no token.
void get_dashboard(RequestContext& context) {
  const std::string name = context.name.empty() ? "index.html" : context.name;
  const auto files = dashboard::get_embedded_files();
  const auto file = std::ranges::find(files, name, &dashboard::EmbeddedFile::name);
  if (file == files.end()) throw Problem(kPathNotFound, "the dashboard has no file of that name");
  context.exchange.send({200, get_content_type(name), file->bytes, kDashboardHeaders});
}

void get_overview(RequestContext& context) {
  const auto serialize_local = [&runtime = context.runtime,
                                parameters = context.parameters](ShardSet /*served_shards*/) {
    return serialize_overview_page(runtime.get_core(), parameters.find("prefix").value_or(""),
                                   parameters.find("after").value_or(""));
  };
  context.query_executor.execute_query(context, {serialize_local});
}

void get_usage(RequestContext& context) {
  const BudgetState& budget_state = require_budget(context.get_catalog(), context.name);
  const UsageQuery query{context.name, context.parameters.get_key(),
                         context.parameters.find("tier")};
  ClusterQueryExecutor::QuerySpec spec{[&runtime = context.runtime, query](ShardSet served_shards) {
    return serialize_local_usage(runtime, query, served_shards);
  }};
  if (const auto key = resolve_bucket_key(budget_state.get_budget(), query)) {
    spec.shard = budget_state.get_shard(*key);
    spec.owner_only = budget_state.get_budget().per_key;
  }
  context.query_executor.execute_query(context, std::move(spec));
}

void list_coordinators(RequestContext& context) {
  send_json(context.exchange, serialize_coordinators(context.query_executor.get_topology()));
}

void list_agents(RequestContext& context) {
  send_json(context.exchange, serialize_agents(context.runtime.list_agents(),
                                               context.runtime.list_rejected_agents()));
}

void adopt_agents(RequestContext& context) {
  CoordinatorRuntime& runtime = context.runtime;
  context.require_not_stopping();
  if (runtime.is_adoption_in_flight())
    throw Problem(kOverloaded, "another adoption is in flight; try again");
  runtime.adopt_agents(
      [body = std::format(R"({{"store_id":"{:016x}","rejected_agents":{}}})",
                          runtime.get_identity().id, runtime.list_rejected_agents().size()),
       reply = context.exchange.defer()](const auto& error) mutable {
        if (error) return send_problem(reply, kUnavailable, *error);
        send_json(reply, body);
      });
}

void get_openapi(RequestContext& context) {
  context.exchange.send({200, http::kJson, kOpenApiDocument});
}

void get_health(RequestContext& context) { context.exchange.send({200, "text/plain", "ok\n"}); }

void get_readiness(RequestContext& context) {
  context.require_not_stopping();
  if (const std::string_view reason = context.runtime.get_not_ready_reason(); !reason.empty())
    throw Problem(kUnavailable, "{}", reason);
  get_health(context);
}

void read_backup_chunk(RequestContext& context) {
  const auto cursor = parse_backup_cursor(context.parameters);
  context.require_not_stopping();
  if (context.runtime.get_backup_read_count() >= kMaxBackupSessions) {
    throw Problem(kOverloaded, "{} backups are already being read; try again", kMaxBackupSessions);
  }
  context.runtime.read_backup(cursor,
                              [reply = context.exchange.defer()](const auto& result) mutable {
                                send_backup_chunk(reply, result);
                              });
}

}  // namespace allot::coordinator::api
