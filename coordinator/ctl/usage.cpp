// The `usage` and `top` commands.

#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <format>
#include <print>
#include <thread>

#include "common/process/clock.h"
#include "coordinator/ctl/api_connection.h"
#include "coordinator/ctl/value_parser.h"

namespace allot::ctl {
namespace {

// Fetches pages until it has kMaxPolledBudgets budgets, and copies each page's `basis` into them.
Json fetch_overview(ApiConnection& coordinator) {
  constexpr std::size_t kMaxPolledBudgets = 2000;
  Json overview;
  for (Json page : coordinator.fetch_pages("/v1/overview")) {
    const std::string basis = page.value("basis", "");
    Json budgets = std::exchange(page.at("budgets"), Json::array());
    if (overview.is_null()) overview = page;
    if (page.contains("gaps")) overview.update({{"partial", true}, {"gaps", page["gaps"]}});
    for (Json& item : budgets) {
      if (!basis.empty()) item["basis"] = basis;
      overview["budgets"].push_back(std::move(item));
    }
    if (overview["budgets"].size() >= kMaxPolledBudgets) break;
  }
  overview.erase("next");
  return overview;
}

double get_check_rate(const Json& item) {
  return item.at("allowed_per_second").get<double>() + item.at("refused_per_second").get<double>();
}

// Computes rates from the coordinator's cumulative counters in successive polls.
class RateSampler {
 public:
  // Returns the overview of the kMaxDisplayedBudgets busiest budgets, with their rates and usage.
  Json poll_rates(ApiConnection& coordinator) {
    Json overview = fetch_overview(coordinator);
    const Time time = now();
    Json& budgets = overview["budgets"];
    for (Json& item : budgets) add_rates(item, to_seconds(time - last_polled_at_));
    last_polled_at_ = time;
    std::stable_sort(budgets.begin(), budgets.end(), [](const Json& a, const Json& b) {
      return get_check_rate(a) > get_check_rate(b);
    });
    if (budgets.size() > kMaxDisplayedBudgets)
      budgets.erase(budgets.begin() + kMaxDisplayedBudgets, budgets.end());
    for (Json& item : budgets) {
      const Reply usage = coordinator.send_request(
          {"GET", make_budget_path(item["budget"].at("name")) + "/usage"}, {404, 503});
      item["usage"] = usage.status == 200 ? parse_reply_json(usage) : Json();
    }
    return overview;
  }

 private:
  static constexpr std::size_t kMaxDisplayedBudgets = 20;

  void add_rates(Json& item, double seconds) {
    const std::string name = format_value(item["budget"].at("name"));
    const std::string basis = item.value("basis", "");
    const bool comparable = std::exchange(basis_by_budget_[name], basis) == basis;
    for (const std::string result : {"allowed", "refused"}) {
      const double count = item.at("counts").at(result);
      double& last = last_counts_.try_emplace({name, result}, count).first->second;
      if (!comparable) last = count;
      // A coordinator restart resets the counters.
      item[result + "_per_second"] = std::max(0.0, count - std::exchange(last, count)) / seconds;
    }
  }

  std::map<std::pair<std::string, std::string>, double> last_counts_;
  // Counters are comparable only while their `basis` is unchanged.
  std::map<std::string, std::string> basis_by_budget_;
  Time last_polled_at_;
};

Row append_usage_cells(Row row, const Json& usage) {
  const Json& full_in = usage.at("full_in_ms");
  row.insert(row.end(),
             {format_thousands(usage.at("used")), format_thousands(usage.at("remaining")),
              format_thousands(usage.at("leased")),
              full_in.is_null() ? "never" : format_duration(full_in)});
  return row;
}

std::string format_limit_cell(const Json& usage) {
  return format_rate(usage) +
         (usage.contains("tier") ? " (" + format_value(usage["tier"]) + ")" : "");
}

std::string format_key_cell(const Json& usage) {
  return usage.contains("key") ? quote_if_needed(decode_key(usage)) : "-";
}

std::string format_decimal(double number) { return std::format("{:.1f}", number); }

void print_leases(const Json& leases) {
  std::vector<Row> rows{{}, {"HELD BY", "SLOTS", "UNSPENT", "RATE/S", "DEMAND/S"}};
  for (const Json& item : leases) {
    rows.push_back({quote_if_needed(format_value(item.at("agent"))),
                    format_thousands(item.at("slots")), format_thousands(item.at("unspent")),
                    format_decimal(item.at("rate_per_second")),
                    format_decimal(item.at("demand_per_second"))});
  }
  if (!leases.empty()) print_table(rows);
}

void print_partial_warnings(const Json& result) {
  for (const Json& gap : result.value("gaps", Json::array()))
    print_line(std::format("The figures are partial: {}.", format_value(gap)));
}

void print_usage(const Json& usage) {
  const bool has_many_keys = usage.contains("keys");
  std::vector<Row> rows{{"KEY", "LIMIT", "USED", "REMAINING", "LEASED", "FULL IN"}};
  for (const Json& item : has_many_keys ? usage["keys"] : Json::array({usage})) {
    rows.push_back(append_usage_cells({format_key_cell(item), format_limit_cell(item)}, item));
  }
  print_table(rows);
  has_many_keys ? print_line(std::format("The busiest of {}.",
                                         format_plural(usage.at("live_keys"), "live key")))
                : print_leases(usage.at("holders"));
  print_partial_warnings(usage);
}

// Returns the budget's only bucket or its top key, or null if no key is in use.
Json get_top_bucket(const Json& usage) {
  if (!usage.contains("keys")) return usage;
  return usage["keys"].empty() ? Json() : usage["keys"].front();
}

void print_overview(const Json& result) {
  print_line(std::format("{} connected, {} lost; {}{}", format_plural(result.at("agents"), "agent"),
                         format_thousands(result.at("lost_agents")),
                         format_plural(result.at("budget_count"), "budget"),
                         result.at("store_failing") ? "; THE STORE IS FAILING" : ""));
  std::vector<Row> rows{{"BUDGET", "ALLOWED/S", "REFUSED/S", "BUSIEST KEY", "LIMIT", "USED",
                         "REMAINING", "LEASED", "FULL IN"}};
  for (const Json& item : result.at("budgets")) {
    const Json& budget = item.at("budget");
    const Json bucket = get_top_bucket(item.at("usage"));
    Row row{format_value(budget.at("name")), format_decimal(item.at("allowed_per_second")),
            format_decimal(item.at("refused_per_second")), format_key_cell(bucket),
            format_rate(budget)};
    rows.push_back(bucket.is_null() ? row : append_usage_cells(row, bucket));
  }
  print_table(rows);
  print_partial_warnings(result);
}

Json fetch_usage(ApiConnection& coordinator, const Arguments& arguments) {
  return coordinator.get_json(make_budget_path(arguments.budget) + "/usage" +
                              make_query({{"key", arguments.key}, {"tier", arguments.tier}}));
}

void print_screen(const Arguments& arguments, RateSampler& sampler, bool clear) {
  ApiConnection coordinator = ApiConnection::open_coordinator(arguments);
  const bool is_overview = arguments.budget.empty();
  const Json result =
      is_overview ? sampler.poll_rates(coordinator) : fetch_usage(coordinator, arguments);
  if (clear) std::print("\x1b[H\x1b[J");
  (arguments.json ? print_json : is_overview ? print_overview : print_usage)(result);
  flush_output();
}

}  // namespace

int show_usage(const Arguments& arguments) {
  ApiConnection coordinator = ApiConnection::open_coordinator(arguments);
  (arguments.json ? print_json : print_usage)(fetch_usage(coordinator, arguments));
  return 0;
}

int show_top(const Arguments& arguments) {
  const auto interval = parse_duration("--interval", arguments.interval);
  if (interval < std::chrono::milliseconds(100))
    throw std::invalid_argument("--interval must be at least 100ms");
  if (arguments.refresh_count < 0) throw std::invalid_argument("--count must not be negative");
  const bool is_terminal = isatty(STDOUT_FILENO) != 0;
  const int count = arguments.refresh_count == 0 && !is_terminal ? 1 : arguments.refresh_count;
  RateSampler sampler;
  if (arguments.budget.empty()) {
    ApiConnection coordinator = ApiConnection::open_coordinator(arguments);
    sampler.poll_rates(coordinator);
    std::this_thread::sleep_for(interval);
  }
  for (std::int64_t screen_count = 1;; ++screen_count) {
    print_screen(arguments, sampler, is_terminal && !arguments.json);
    if (screen_count == count) break;
    std::this_thread::sleep_for(interval);
  }
  return 0;
}

}  // namespace allot::ctl
