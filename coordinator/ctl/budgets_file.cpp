// The `apply` and `export` commands.

#include <nlohmann/json.hpp>

#include <format>

#include "common/budget/budgets_file.h"
#include "common/budget/serialization.h"
#include "common/process/text_file.h"
#include "coordinator/api/problem.h"
#include "coordinator/ctl/api_connection.h"

namespace allot::ctl {
namespace {

constexpr std::size_t kLargeFileBytes = std::size_t{1} << 20;
constexpr std::chrono::minutes kApplyTimeout(5);

void print_field_diffs(const Json& before, const Json& after) {
  Json fields = before;
  fields.update(after);
  for (const auto& [field, value] : fields.items()) {
    const Json old_value = before.value(field, Json("(none)"));
    const Json new_value = after.value(field, Json("(none)"));
    if (old_value != new_value)
      print_line(
          std::format("    {}: {} -> {}", field, format_value(old_value), format_value(new_value)));
  }
  if (before.at("kind") == after.at("kind") && before.at("per_key") == after.at("per_key")) return;
  print_line("    (this discards the recorded usage, and needs --force)");
}

// A coordinator of release 0.2.0 omits the counts that were added since.
std::int64_t get_count(const Json& object, const char* name) {
  return object.value(name, std::int64_t{0});
}

void print_override_diffs(const Json& diff) {
  for (const Json& item : diff.at("overrides")) {
    const bool added = item.at("before").is_null();
    print_line(std::format(
        "    {} override {}: {}{}", added ? '+' : '~', quote_if_needed(decode_key(item)),
        added ? "" : format_rate(item["before"]) + " -> ", format_rate(item.at("after"))));
  }
  const Json pruned = diff.value("pruned_overrides", Json::array());
  for (const Json& item : pruned)
    print_line(std::format("    - override {}: {}", quote_if_needed(decode_key(item)),
                           format_rate(item.at("before"))));
  const auto unlisted_count = get_count(diff, "overrides_set") - std::ssize(diff["overrides"]) +
                              get_count(diff, "overrides_deleted") - std::ssize(pruned);
  if (unlisted_count > 0)
    print_line(std::format("    and {}", format_plural(unlisted_count, "more override")));
}

void print_budget_diff(const Json& diff) {
  const std::string name = diff.at("name");
  const Json& before = diff.at("before");
  const Json& after = diff.at("after");
  if (after.is_null()) {
    print_line(std::format("- {}: {}", name, format_rate(before)));
  } else if (before.is_null()) {
    print_line(std::format("+ {}: {}, {}{}", name, format_rate(after),
                           format_value(after.at("kind")), after.at("per_key") ? ", per key" : ""));
  } else {
    print_line("~ " + name);
    print_field_diffs(before, after);
  }
  print_override_diffs(diff);
}

void print_apply_result(const Json& result) {
  if (const std::int64_t adopted = get_count(result, "overrides_adopted"); adopted > 0) {
    print_line(std::format("{} {} of unknown source as the file's.",
                           result.at("applied") ? "Marked" : "Would mark",
                           format_plural(adopted, "override")));
  }
  if (result.at("budgets").empty()) return print_line("Nothing to change.");
  for (const Json& diff : result["budgets"]) print_budget_diff(diff);
  const std::int64_t created = result.at("created");
  const std::int64_t changed = result.at("changed");
  const std::int64_t deleted = result.at("deleted");
  const auto unlisted_count = created + changed + deleted - std::ssize(result["budgets"]);
  if (unlisted_count > 0) print_line("and " + format_plural(unlisted_count, "more budget"));
  for (const Json& reason : result.value("discards", Json::object()))
    print_line("Needs --force: " + format_value(reason));
  const std::int64_t deleted_overrides = get_count(result, "overrides_deleted");
  print_line(std::format(
      "{}: {} created, {} changed, {} deleted; {} set{}.",
      result.at("applied") ? "Applied" : "Dry run", format_plural(created, "budget"),
      format_thousands(changed), format_thousands(deleted),
      format_plural(result.at("overrides_set"), "override"),
      deleted_overrides > 0 ? ", " + format_thousands(deleted_overrides) + " deleted" : ""));
}

Request make_apply_request(const Arguments& arguments) {
  const std::string query = make_query({{"dry_run", to_flag_value(arguments.dry_run)},
                                        {"prune", to_flag_value(arguments.prune)},
                                        {"force", to_flag_value(arguments.force)}});
  const std::string path = arguments.file == "-" ? "/dev/stdin" : arguments.file;
  Request request{
      "POST", "/v1/apply" + query, read_text_file(path, kMaxBudgetsFileBytes), {}, kApplyTimeout};
  request.on_sent = [size = request.body.size(),
                     progress = ProgressReporter()](std::size_t sent) mutable {
    if (sent < size) return progress.update(std::format("sent {}%", 100 * sent / size));
    if (size >= kLargeFileBytes)
      print_warning(std::format("sent {}; waiting for the coordinator",
                                format_plural(std::int64_t(size), "byte")));
  };
  return request;
}

// A budget keeps its overrides when its kind changes, so some may be invalid in a file.
std::optional<std::string> find_export_error(const Budget& budget, const std::string& key,
                                             const Json& limit_spec) {
  if (!is_utf8(key)) return "its key is not UTF-8";
  try {
    parse_override_json(budget, limit_spec.dump());
    return std::nullopt;
  } catch (const InvalidInput& error) {
    return error.what();
  }
}

// A vector, because filling an ordered_json object takes quadratic time.
using JsonMembers = std::vector<std::pair<std::string, Json>>;

JsonMembers fetch_overrides(ApiConnection& coordinator, const Json& fields,
                            ProgressReporter& progress) {
  const Budget budget = parse_budget_json(format_value(fields.at("name")), fields.dump());
  JsonMembers overrides;
  if (!budget.per_key) return overrides;
  const std::string path = make_budget_path(budget.name) + "/overrides";
  for (Json limit_spec : coordinator.fetch_items(path, "overrides")) {
    std::string key = decode_key(limit_spec);
    limit_spec.erase("key");
    limit_spec.erase("key_escaped");
    if (const auto error = find_export_error(budget, key, limit_spec)) {
      print_warning(std::format("left out the override of {} for {}: {}", budget.name,
                                quote_if_needed(key), *error));
      continue;
    }
    overrides.emplace_back(std::move(key), std::move(limit_spec));
    progress.update(std::format("read {} of {}", format_plural(std::ssize(overrides), "override"),
                                budget.name));
  }
  return overrides;
}

Json to_json_object(JsonMembers members) {
  return Json::object_t(std::make_move_iterator(members.begin()),
                        std::make_move_iterator(members.end()));
}

// JSON is valid YAML, so only the outer maps use block style, for readable diffs.
// NOLINTNEXTLINE(misc-no-recursion): `remaining_depth` bounds the recursion.
void print_yaml(const Json& map, std::size_t indent, int remaining_depth) {
  constexpr std::size_t kMaxSimpleKeyBytes = 1000;
  const std::string padding(indent, ' ');
  for (const auto& [name, value] : map.items()) {
    // Names at even depths are user input, and YAML gives some unquoted words a meaning.
    std::string label = padding + (remaining_depth % 2 == 0 ? quote_text(name) : name);
    if (label.size() > kMaxSimpleKeyBytes) {
      print_line(padding + "? " + quote_text(name));
      label = padding;
    }
    const bool is_block = remaining_depth > 0 && value.is_object() && !value.empty();
    print_line(label + (is_block ? ":" : ": " + value.dump()));
    if (is_block) print_yaml(value, indent + 2, remaining_depth - 1);
  }
}

}  // namespace

int apply_file(const Arguments& arguments) {
  ApiConnection coordinator = ApiConnection::open_coordinator(arguments);
  Request request = make_apply_request(arguments);
  // With a wrong token the upload would fail as too large, so check the token first.
  coordinator.get_json("/v1/agents");
  const Reply reply = coordinator.send_request(std::move(request), {400});
  if (reply.status == 400) {
    if (get_problem_field(reply, "code") != coordinator::api::kInvalidFile.code)
      coordinator.throw_reply_error(reply);
    // The coordinator names the file "body", before the first colon.
    const std::string detail = get_problem_field(reply, "detail");
    throw std::runtime_error(std::format("{}:{}; nothing was changed", arguments.file,
                                         detail.substr(detail.find(':') + 1)));
  }
  const Json result = parse_reply_json(reply);
  arguments.json ? print_json(result) : print_apply_result(result);
  return arguments.dry_run && !result.at("budgets").empty() ? kExitHasDiff : 0;
}

int export_budgets(const Arguments& arguments) {
  ApiConnection coordinator = ApiConnection::open_coordinator(arguments);
  ProgressReporter progress;
  JsonMembers budgets;
  for (Json budget : coordinator.fetch_items("/v1/budgets", "budgets")) {
    JsonMembers overrides = fetch_overrides(coordinator, budget, progress);
    std::string name = budget.at("name");
    budget.erase("name");
    if (!overrides.empty()) budget["overrides"] = to_json_object(std::move(overrides));
    budgets.emplace_back(std::move(name), std::move(budget));
  }
  Json file;
  file["budgets"] = to_json_object(std::move(budgets));
  arguments.json ? print_json(file) : print_yaml(file, 0, 3);
  return 0;
}

}  // namespace allot::ctl
