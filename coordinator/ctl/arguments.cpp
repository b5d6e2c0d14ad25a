#include "coordinator/ctl/arguments.h"

#include <absl/strings/str_replace.h>

#include <CLI/CLI.hpp>

#include <format>

#include "common/process/program.h"

namespace allot::ctl {
namespace {

constexpr const char* kRateHelp = "Such as 1000/s, 5/min, 100/15m or 2M/day; or a count alone";

std::string to_flag_name(const std::string& field) {
  return absl::StrReplaceAll(field, {{"_", "-"}});
}

// Declares the arguments of one subcommand.
class SubcommandBuilder {
 public:
  SubcommandBuilder(CLI::App& app, Arguments& arguments, const char* name, const char* help,
                    Command command)
      : app_(*app.add_subcommand(name, help)), arguments_(arguments) {
    app_.callback([&arguments, command] { arguments.command = command; });
  }

  SubcommandBuilder& add_required(const char* name, std::string& target, const char* help) {
    app_.add_option(name, target, help)->required();
    return *this;
  }
  SubcommandBuilder& add_budget_argument() {
    return add_required("BUDGET", arguments_.budget, "The budget's name");
  }
  SubcommandBuilder& add_option(const char* name, auto& target, const char* help) {
    app_.add_option(name, target, help)->allow_extra_args(false);
    return *this;
  }
  // CLI11 would parse an empty value as nullopt, and `reset --key ""` must not mean all keys.
  SubcommandBuilder& add_option(const char* name, std::optional<std::string>& target,
                                const char* help) {
    app_.add_option_function<std::string>(
        name, [&target](const std::string& value) { target = value; }, help);
    return *this;
  }
  SubcommandBuilder& add_flag(const char* name, bool& target, const char* help) {
    app_.add_flag(name, target, help);
    return *this;
  }
  SubcommandBuilder& add_string_field(const std::string& field, const char* help) {
    app_.add_option_function<std::string>(
        "--" + to_flag_name(field),
        [&fields = arguments_.string_fields, field](const std::string& value) {
          fields[field] = value;
        },
        help);
    return *this;
  }
  SubcommandBuilder& add_bool_field(const std::string& field, const char* help) {
    app_.add_flag_function(
        std::format("--{0},!--no-{0}", to_flag_name(field)),
        [&fields = arguments_.bool_fields, field](std::int64_t count) {
          fields[field] = count > 0;
        },
        help);
    return *this;
  }

 private:
  CLI::App& app_;
  Arguments& arguments_;
};

void declare_global_options(CLI::App& app, Arguments& a) {
  const auto add_file_option = [&](const char* name, std::optional<std::string>& target,
                                   const char* help) {
    return app
        .add_option_function<std::string>(
            name, [&target](const std::string& path) { target = path; }, help)
        ->type_name("FILE");
  };
  app.add_option("--coordinator", a.coordinator_urls,
                 "Coordinators; the first that is ready is used")
      ->type_name("URL[,URL]")
      ->capture_default_str()
      ->envname("ALLOT_COORDINATOR");
  app.add_option("--agent", a.agent_url, "The agent that `check` uses")
      ->type_name("URL")
      ->capture_default_str()
      ->envname("ALLOT_AGENT");
  add_file_option("--token-file", a.token_file, "The bearer token to send")
      ->envname("ALLOT_TOKEN_FILE");
  add_file_option("--ca-file", a.ca_file, "Authorities to trust for https")
      ->envname("ALLOT_CA_FILE");
  app.add_flag("--json", a.json, "Print JSON, for scripts");
}

void declare_write_commands(CLI::App& app, Arguments& a) {
  SubcommandBuilder(app, a, "set", "Create a budget, or change only the fields named", set_budget)
      .add_budget_argument()
      .add_option("RATE", a.rate, kRateHelp)
      .add_option("--burst", a.burst, "The capacity of a token bucket")
      .add_bool_field("per_key", "A bucket for each key")
      .add_string_field("kind",
                        "token_bucket, fixed_window, sliding_window, sliding_log or concurrency")
      .add_string_field("time_zone", "The calendar of a fixed_window, such as Europe/Paris")
      .add_string_field("enforcement", "leased, exact or local")
      .add_string_field("on_outage", "share, deny or allow")
      .add_string_field("key_from", "Where the gate finds the key: client_ip or header:NAME")
      .add_bool_field("shadow", "Decide and count, but answer allowed")
      .add_bool_field("charge_denied", "Record an Envoy hits_addend that does not fit, as debt")
      .add_option("--max-keys", a.max_keys, "The maximum number of live keys")
      .add_option("--tier", a.tiers, "NAME=RATE or NAME=unlimited; may be repeated")
      .add_option("--no-tier", a.removed_tiers, "Remove this tier; may be repeated")
      .add_flag("--force", a.force, "Allow a new kind or per-key, which discards recorded usage");
  SubcommandBuilder(app, a, "delete", "Delete a budget and its overrides", delete_budget)
      .add_budget_argument();
  SubcommandBuilder(app, a, "override", "List, show, set or delete the limits of single keys",
                    manage_override)
      .add_budget_argument()
      .add_option("KEY", a.key, "Leave it out to list them all")
      .add_option("RATE", a.rate, kRateHelp)
      .add_option("--burst", a.burst, "The capacity of the key's token bucket")
      .add_flag("--unlimited", a.unlimited, "Never deny the key")
      .add_flag("--delete", a.remove, "Return the key to the budget's default limit");
  SubcommandBuilder(app, a, "reset", "Refill a bucket", reset_budget)
      .add_budget_argument()
      .add_option("--key", a.key, "The key to refill")
      .add_flag("--all", a.all_keys, "Refill every key");
  SubcommandBuilder(app, a, "adopt", "Move the agents that have lost their store to this one",
                    adopt_agents);
}

void declare_read_commands(CLI::App& app, Arguments& a) {
  SubcommandBuilder(app, a, "get", "Show a budget", get_budget).add_budget_argument();
  SubcommandBuilder(app, a, "list", "List the budgets", list_budgets);
  SubcommandBuilder(app, a, "usage", "Show usage and leases, or the top keys", show_usage)
      .add_budget_argument()
      .add_option("--key", a.key, "The key to show")
      .add_option("--tier", a.tier, "The tier whose limit applies");
  SubcommandBuilder(app, a, "agents", "List the agents", list_agents);
  SubcommandBuilder(app, a, "coordinators", "List the coordinators and their shards",
                    list_coordinators);
  SubcommandBuilder(app, a, "top", "Watch the budgets, or one of them, live", show_top)
      .add_option("BUDGET", a.budget, "Watch only this budget, in detail")
      .add_option("--interval", a.interval, "The time between screens (default: 1s)")
      .add_option("--count", a.refresh_count,
                  "Stop after this many (default: 1, unless on a terminal)");
  SubcommandBuilder(app, a, "check", "Send a check to an agent; exit 0 if allowed and 1 if denied",
                    check_budget)
      .add_budget_argument()
      .add_option("--key", a.key, "The key to spend from")
      .add_option("--tier", a.tier, "One of the budget's tiers")
      .add_option("--cost", a.cost, "The tokens to spend (default: 1)")
      .add_option("--wait", a.wait, "Wait up to this long for them, such as 30s")
      .add_flag("--peek", a.peek, "Decide without spending");
}

void declare_file_commands(CLI::App& app, Arguments& a) {
  SubcommandBuilder(app, a, "apply", "Apply a budgets file atomically", apply_file)
      .add_required("FILE", a.file, "YAML or JSON; - is standard input")
      .add_flag("--dry-run", a.dry_run, "Only show the difference; exit 2 if there is one")
      .add_flag("--prune", a.prune,
                "Delete the budgets, and overrides from files, that the file lacks")
      .add_flag("--force", a.force, "Allow changes that discard recorded usage");
  SubcommandBuilder(app, a, "export", "Print the budgets and overrides as a file for apply",
                    export_budgets);
  SubcommandBuilder(app, a, "backup", "Save budgets, overrides and bucket states, for --restore",
                    save_backup)
      .add_required("FILE", a.file, "The file to write");
}

}  // namespace

std::optional<Arguments> parse_arguments(int argc, const char* const* argv) {
  Arguments arguments;
  CLI::App app("Manages Allot's budgets. Any failure exits 3.", "allotctl");
  app.set_version_flag("--version", std::format("allotctl {}", get_release_version()));
  app.fallthrough()->require_subcommand(0, 1);
  declare_global_options(app, arguments);
  declare_write_commands(app, arguments);
  declare_read_commands(app, arguments);
  declare_file_commands(app, arguments);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(std::format("{} (see --help)", error.what()));
  }
  if (arguments.command == nullptr) throw std::invalid_argument("name a command (see --help)");
  return arguments;
}

}  // namespace allot::ctl
