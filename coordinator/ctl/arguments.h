#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace allot::ctl {

// Exit codes. Failure has its own, so that a script cannot mistake it for a result.
inline constexpr int kExitDenied = 1;
inline constexpr int kExitHasDiff = 2;
inline constexpr int kExitFailure = 3;

struct Arguments;
using Command = int (*)(const Arguments&);

// The command line, with its values unparsed. Each command reads only the fields that it declares.
struct Arguments {
  Command command = nullptr;
  std::string coordinator_urls = "http://127.0.0.1:7400";
  std::string agent_url = "http://127.0.0.1:7401";
  std::optional<std::string> token_file;
  std::optional<std::string> ca_file;
  bool json = false;

  std::string budget;
  std::string file;
  std::optional<std::string> key;
  std::optional<std::string> tier;
  std::optional<std::string> rate;
  std::optional<std::string> burst;
  std::optional<std::string> max_keys;
  std::optional<std::string> cost;
  std::optional<std::string> wait;
  // Budget fields that `set` passes through unchanged, by JSON name.
  std::map<std::string, std::string> string_fields;
  std::map<std::string, bool> bool_fields;
  std::vector<std::string> tiers;  // NAME=RATE
  std::vector<std::string> removed_tiers;
  std::string interval = "1s";
  int refresh_count = 0;
  bool all_keys = false;
  bool dry_run = false;
  bool force = false;
  bool peek = false;
  bool prune = false;
  bool remove = false;
  bool unlimited = false;
};

// Returns nullopt after --help or --version. Throws std::invalid_argument.
std::optional<Arguments> parse_arguments(int argc, const char* const* argv);

// The commands. Each returns the exit code, or throws a std::exception with the cause and remedy.
int set_budget(const Arguments& arguments);
int delete_budget(const Arguments& arguments);
int reset_budget(const Arguments& arguments);
int manage_override(const Arguments& arguments);
int get_budget(const Arguments& arguments);
int list_budgets(const Arguments& arguments);
int list_agents(const Arguments& arguments);
int adopt_agents(const Arguments& arguments);
int list_coordinators(const Arguments& arguments);
int check_budget(const Arguments& arguments);
int show_usage(const Arguments& arguments);
int show_top(const Arguments& arguments);
int apply_file(const Arguments& arguments);
int export_budgets(const Arguments& arguments);
int save_backup(const Arguments& arguments);

}  // namespace allot::ctl
