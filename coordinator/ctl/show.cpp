// The commands that make one request and print its result.

#include <nlohmann/json.hpp>

#include <format>

#include "common/budget/serialization.h"
#include "coordinator/ctl/api_connection.h"
#include "coordinator/ctl/value_parser.h"

namespace allot::ctl {
namespace {

void print_budget(const Json& budget) {
  std::vector<Row> rows;
  for (const auto& [field, value] : budget.items()) {
    if (field != "tiers") rows.push_back({field, format_value(value)});
  }
  const Json tiers = budget.value("tiers", Json::object());
  for (const auto& [name, tier] : tiers.items())
    rows.push_back({"tier " + name, format_rate(tier)});
  print_table(rows);
  print_line(format_max_per_period(budget));
}

Row make_budget_row(const Json& budget) {
  return {budget.at("name"),
          format_rate(budget),
          budget.at("kind"),
          budget.at("per_key") ? "yes" : "no",
          format_value(budget.at("enforcement")) + (budget.at("shadow") ? ", shadow" : ""),
          budget.at("on_outage")};
}

void print_agents(const Json& agents) {
  std::vector<Row> rows{{"NAME", "VERSION", "STATE", "SILENT FOR"}};
  for (const auto& [list, state] : {std::pair("agents", "connected"), std::pair("lost", "lost"),
                                    std::pair("rejected", "rejected")}) {
    for (const Json& agent : agents.value(list, Json::array())) {
      rows.push_back({quote_if_needed(format_value(agent.at("name"))),
                      quote_if_needed(format_value(agent.at("version"))), state,
                      format_duration(agent.at("silent_ms"))});
    }
  }
  print_table(rows);
  if (!agents.contains("rejected")) return;
  print_line(
      "A rejected agent has the budgets of another store. If this store is the right one, run "
      "`allotctl adopt`.");
}

void print_coordinators(const Json& cluster) {
  std::vector<Row> rows{{"URL", "SHARDS", "ANSWERED"}};
  for (const Json& coordinator : cluster.at("coordinators")) {
    rows.push_back({format_value(coordinator.at("url")), format_thousands(coordinator.at("shards")),
                    coordinator.at("self") ? "yes" : "-"});
  }
  print_table(rows);
  if (cluster.at("unowned_shards") != 0)
    print_line(
        std::format("No coordinator has {}.", format_plural(cluster["unowned_shards"], "shard")));
  if (!cluster.at("in_touch"))
    print_line("The one that answered is disconnected from etcd, so this may be outdated.");
}

Request make_check_request(const Arguments& arguments) {
  validate_name(arguments.budget);
  const auto wait = parse_duration("--wait", arguments.wait.value_or("0"));
  if (wait > std::chrono::minutes(1)) throw std::invalid_argument("--wait may be at most 60s");
  const std::string query = make_query(
      {{"budget", arguments.budget},
       {"key", arguments.key},
       {"tier", arguments.tier},
       {"cost", std::to_string(parse_count("--cost", arguments.cost.value_or("1")))},
       {"wait_ms", arguments.wait ? std::optional(std::to_string(wait.count())) : std::nullopt},
       {"peek", to_flag_value(arguments.peek)}});
  return {.method = "POST",
          .target = "/v1/check" + query,
          .io_timeout = wait + http::Client::kDefaultIoTimeout};
}

std::string format_decision(const Json& decision) {
  std::string text = decision.at("allowed")
                         ? "allowed"
                         : std::format("refused ({})", format_value(decision.at("reason")));
  text += std::format(": {} remaining, limit {}", format_thousands(decision.at("remaining")),
                      format_thousands(decision.at("limit")));
  if (decision.contains("retry_after_ms"))
    text += "; retry in " + format_duration(decision["retry_after_ms"]);
  if (decision.contains("shadow_denied")) text += "; a shadow budget would have refused";
  if (decision.contains("degraded")) text += "; decided without the coordinator";
  if (decision.contains("ticket")) text += "; ticket " + format_value(decision["ticket"]);
  return text;
}

// Fetches `path` from the coordinator, and prints it as JSON or with `print_text`.
int show_resource(const Arguments& arguments, const std::string& path,
                  void (*print_text)(const Json&)) {
  (arguments.json ? print_json
                  : print_text)(ApiConnection::open_coordinator(arguments).get_json(path));
  return 0;
}

}  // namespace

int get_budget(const Arguments& arguments) {
  return show_resource(arguments, make_budget_path(arguments.budget), print_budget);
}

int list_budgets(const Arguments& arguments) {
  Json budgets = Json::array();
  std::vector<Row> rows{{"NAME", "LIMIT", "KIND", "PER KEY", "ENFORCEMENT", "ON OUTAGE"}};
  ApiConnection coordinator = ApiConnection::open_coordinator(arguments);
  for (const Json& budget : coordinator.fetch_items("/v1/budgets", "budgets"))
    arguments.json ? budgets.push_back(budget) : rows.push_back(make_budget_row(budget));
  arguments.json ? print_json({{"budgets", budgets}}) : print_table(rows);
  return 0;
}

int list_agents(const Arguments& arguments) {
  return show_resource(arguments, "/v1/agents", print_agents);
}

int adopt_agents(const Arguments& arguments) {
  // With a list of URLs, the first that is ready could be the wrong store.
  if (arguments.coordinator_urls.contains(','))
    throw std::invalid_argument(
        "adopt needs one URL in --coordinator: that of the store to move to");
  const Json result = parse_reply_json(
      ApiConnection::open_coordinator(arguments).send_request({"POST", "/v1/agents/adopt"}));
  print_result(
      arguments, result,
      std::format("Store {} adopts the agents that have lost their own store; it was rejecting {}",
                  format_value(result.at("store_id")),
                  format_plural(result.at("rejected_agents"), "agent")));
  return 0;
}

int list_coordinators(const Arguments& arguments) {
  return show_resource(arguments, "/v1/coordinators", print_coordinators);
}

int check_budget(const Arguments& arguments) {
  const Json decision = parse_reply_json(
      ApiConnection::open_agent(arguments).send_request(make_check_request(arguments), {429}));
  arguments.json ? print_json(decision) : print_line(format_decision(decision));
  return decision.at("allowed") ? 0 : kExitDenied;
}

}  // namespace allot::ctl
