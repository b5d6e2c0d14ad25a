#include "common/process/flags.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <format>
#include <stdexcept>

#include "common/process/log.h"
#include "common/process/program.h"

namespace allot {
namespace {

std::string get_variable_name(const Flags::Flag& flag) {
  return "ALLOT_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag.name.substr(2), {{"-", "_"}}));
}

void declare_flag(CLI::App& app, const Flags::Flag& flag, bool repeatable) {
  const std::string help = std::format("{} [{}]", flag.help, get_variable_name(flag));
  if (flag.placeholder.empty()) {
    app.add_flag(flag.name, help);
    return;
  }
  app.add_option(flag.name, help)
      ->type_name(flag.placeholder)
      ->multi_option_policy(repeatable ? CLI::MultiOptionPolicy::TakeAll
                                       : CLI::MultiOptionPolicy::Throw);
}

}  // namespace

Flags::Flags(std::string program, std::string description)
    : program_(std::move(program)), description_(std::move(description)) {
  add_flag({"--log-level", "LEVEL", "debug, info, warn, error or off (default: info)"},
           set_log_level);
}

void Flags::add_string_flag(Flag flag, std::string& target) {
  if (!target.empty()) flag.help += std::format(" (default: {})", target);
  add_flag(std::move(flag), [&target](const std::string& value) {
    // An unset shell variable must not disable a token file or a certificate.
    if (value.empty()) throw std::invalid_argument("the value is empty");
    target = value;
  });
}

void Flags::add_integer_flag(Flag flag, int& target, int min, int max) {
  if (target >= min) flag.help += std::format(" (default: {})", target);
  add_flag(std::move(flag), [&target, min, max](const std::string& value) {
    if (absl::SimpleAtoi(value, &target) && target >= min && target <= max) return;
    throw std::invalid_argument(
        std::format("{} is not an integer from {} to {}", quote_untrusted(value), min, max));
  });
}

void Flags::add_bool_flag(std::string name, std::string help, bool& target) {
  add_flag({std::move(name), "", std::move(help)}, [&target](const std::string& value) {
    if (absl::SimpleAtob(value, &target)) return;
    throw std::invalid_argument(quote_untrusted(value) + " is neither true nor false");
  });
}

void Flags::add_flag(Flag flag, Setter setter) {
  entries_.push_back({std::move(flag), std::move(setter)});
}

void Flags::add_repeated_flag(Flag flag, Setter setter) {
  entries_.push_back({std::move(flag), std::move(setter), true});
}

bool Flags::parse(int argc, const char* const* argv) const {
  CLI::App app(description_, program_);
  app.set_version_flag("--version", std::format("{} {}", program_, get_release_version()));
  for (const Entry& entry : entries_) declare_flag(app, entry.flag, entry.repeatable);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return false;
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(std::format("{} (see --help)", error.what()));
  }
  for (const Entry& entry : entries_) {
    const auto& values = app.get_option(entry.flag.name)->results();
    values.empty() ? entry.apply_variable() : entry.apply(entry.flag.name, values);
  }
  return true;
}

void Flags::Entry::apply(const std::string& source, const std::vector<std::string>& values) const {
  try {
    if (!repeatable && values.size() > 1) throw std::invalid_argument("may be given only once");
    for (const std::string& value : values) setter(value);
  } catch (const std::exception& error) {
    throw std::invalid_argument(std::format("{}: {}", source, error.what()));
  }
}

// CLI11 can read variables too, but it neither splits them nor names them in its errors.
void Flags::Entry::apply_variable() const {
  const std::string variable = get_variable_name(flag);
  const char* value = std::getenv(variable.c_str());
  if (value == nullptr || *value == '\0') return;
  std::vector<std::string> values{value};
  if (repeatable) values = absl::StrSplit(value, ',');
  apply(variable, values);
}

}  // namespace allot
