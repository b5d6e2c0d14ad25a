// The commands that change one budget, override or bucket.

#include <absl/strings/ascii.h>
#include <nlohmann/json.hpp>

#include <format>

#include "coordinator/ctl/api_connection.h"
#include "coordinator/ctl/value_parser.h"

namespace allot::ctl {
namespace {

void set_rate_fields(const std::string& text, Json& limit_spec) {
  const Rate rate = parse_rate(text);
  limit_spec["limit"] = rate.limit;
  if (rate.period) limit_spec["per"] = *rate.period;
}

Json parse_limit_spec(const std::string& text) {
  Json limit_spec = Json::object();
  text == "unlimited" ? void(limit_spec["unlimited"] = true) : set_rate_fields(text, limit_spec);
  return limit_spec;
}

// Erases the defaults that the coordinator filled in, so that they are recomputed for the new
// fields.
void erase_defaults(const Arguments& arguments, Json& budget) {
  if (budget.contains("burst") && budget["burst"] == budget["limit"]) budget.erase("burst");
  if (!arguments.string_fields.contains("kind")) return;
  const std::string kind = absl::AsciiStrToLower(arguments.string_fields.at("kind"));
  if (kind != "token_bucket") budget.erase("burst");
  if (kind != "fixed_window") budget.erase("time_zone");
  if (kind == "concurrency") budget.erase("per");
}

void edit_tiers(const Arguments& arguments, Json& budget) {
  for (const std::string& name : arguments.removed_tiers) {
    if (budget.contains("tiers") && budget["tiers"].erase(name) > 0) continue;
    throw std::invalid_argument("--no-tier: the budget has no tier " + quote_if_needed(name));
  }
  for (const std::string& tier : arguments.tiers) {
    const std::size_t equals = tier.find('=');
    if (equals == std::string::npos) {
      throw std::invalid_argument("--tier takes NAME=RATE, such as pro=5000/s, not " +
                                  quote_if_needed(tier));
    }
    budget["tiers"][tier.substr(0, equals)] = parse_limit_spec(tier.substr(equals + 1));
  }
}

void set_bool_field(const std::string& field, bool value, Json& budget) {
  const bool is_envoy_field = field == "charge_denied";
  if (is_envoy_field && !budget.contains("envoy"))
    throw std::invalid_argument("--charge-denied: the budget has no `envoy`; set that in a file");
  (is_envoy_field ? budget["envoy"] : budget)[field] = value;
}

Json apply_budget_edits(const Arguments& arguments, Json budget) {
  erase_defaults(arguments, budget);
  if (arguments.rate) set_rate_fields(*arguments.rate, budget);
  if (arguments.burst) budget["burst"] = parse_count("--burst", *arguments.burst);
  if (arguments.max_keys) budget["max_keys"] = parse_count("--max-keys", *arguments.max_keys);
  for (const auto& [field, value] : arguments.string_fields) budget[field] = value;
  for (const auto& [field, value] : arguments.bool_fields) set_bool_field(field, value, budget);
  edit_tiers(arguments, budget);
  if (budget.contains("limit")) return budget;
  throw std::invalid_argument(std::format(
      "there is no budget {0} yet, so give its rate: allotctl set {0} 1000/s", arguments.budget));
}

// Read-modify-write. Returns a 412 if another client changed the budget in between.
Reply try_set_budget(ApiConnection& coordinator, const Arguments& arguments) {
  const std::string path = make_budget_path(arguments.budget);
  Reply current = coordinator.send_request({"GET", path}, {404});
  const bool exists = current.status != 404;
  const Json budget =
      apply_budget_edits(arguments, exists ? parse_reply_json(current) : Json::object());
  const Headers condition =
      exists ? Headers{{"If-Match", current.headers["etag"]}} : Headers{{"If-None-Match", "*"}};
  return coordinator.send_request(
      {"PUT", path + make_query({{"force", to_flag_value(arguments.force)}}), dump_json(budget),
       condition},
      {412});
}

void list_overrides(const Arguments& arguments, ApiConnection& coordinator,
                    const std::string& path) {
  Json overrides = Json::array();
  std::vector<Row> rows{{"KEY", "LIMIT"}};
  for (const Json& item : coordinator.fetch_items(path, "overrides")) {
    arguments.json ? overrides.push_back(item)
                   : rows.push_back({quote_if_needed(decode_key(item)), format_rate(item)});
  }
  arguments.json ? print_json({{"overrides", overrides}}) : print_table(rows);
}

// Builds the GET, PUT or DELETE request for the override at `path`.
Request make_override_request(const Arguments& arguments, const std::string& path) {
  if (int{arguments.rate.has_value()} + int{arguments.unlimited} + int{arguments.remove} > 1) {
    throw std::invalid_argument("give only one of a rate, --unlimited and --delete");
  }
  if (arguments.burst && !arguments.rate)
    throw std::invalid_argument("--burst needs a rate with it");
  if (arguments.remove) return {"DELETE", path};
  if (!arguments.rate && !arguments.unlimited) return {"GET", path};
  Json limit_spec = parse_limit_spec(arguments.rate.value_or("unlimited"));
  if (arguments.burst) limit_spec["burst"] = parse_count("--burst", *arguments.burst);
  return {"PUT", path, dump_json(limit_spec)};
}

}  // namespace

int set_budget(const Arguments& arguments) {
  constexpr int kMaxAttempts = 20;
  ApiConnection coordinator = ApiConnection::open_coordinator(arguments);
  Reply reply = try_set_budget(coordinator, arguments);
  for (int attempt_count = 1; reply.status == 412; ++attempt_count) {
    if (attempt_count == kMaxAttempts)
      throw std::runtime_error("other clients keep changing the budget; try again");
    reply = try_set_budget(coordinator, arguments);
  }
  const Json budget = parse_reply_json(reply);
  print_result(arguments, budget,
               std::format("{} {}: {}", reply.status == 201 ? "Created" : "Saved", arguments.budget,
                           format_rate(budget)));
  if (!arguments.json) print_line(format_max_per_period(budget));
  return 0;
}

int delete_budget(const Arguments& arguments) {
  ApiConnection::open_coordinator(arguments).send_request(
      {"DELETE", make_budget_path(arguments.budget)});
  print_result(arguments, {{"deleted", arguments.budget}}, "Deleted " + arguments.budget);
  return 0;
}

int reset_budget(const Arguments& arguments) {
  const std::string query =
      make_query({{"key", arguments.key}, {"all", to_flag_value(arguments.all_keys)}});
  ApiConnection::open_coordinator(arguments).send_request(
      {"POST", make_budget_path(arguments.budget) + "/reset" + query});
  print_result(arguments, {{"reset", arguments.budget}},
               "Refilled " + arguments.budget +
                   (arguments.key ? " for " + quote_if_needed(*arguments.key) : ""));
  return 0;
}

int manage_override(const Arguments& arguments) {
  ApiConnection coordinator = ApiConnection::open_coordinator(arguments);
  const std::string path = make_budget_path(arguments.budget) + "/overrides";
  const Request request =
      make_override_request(arguments, path + '/' + percent_encode(arguments.key.value_or("")));
  if (!arguments.key) {
    if (request.method != "GET") throw std::invalid_argument("name the key after the budget");
    list_overrides(arguments, coordinator, path);
    return 0;
  }
  const Reply reply = coordinator.send_request(request);
  const Json result =
      arguments.remove ? Json{{"deleted", *arguments.key}} : parse_reply_json(reply);
  print_result(arguments, result,
               std::format("{} for {}: {}", arguments.budget, quote_if_needed(*arguments.key),
                           arguments.remove ? "no override" : format_rate(result)));
  return 0;
}

}  // namespace allot::ctl
