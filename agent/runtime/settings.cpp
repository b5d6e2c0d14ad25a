#include "agent/runtime/settings.h"

#include <unistd.h>

#include <array>
#include <format>

namespace allot::agent::runtime {
namespace {

std::string get_host_name() {
  std::array<char, kMaxNameBytes + 1> name{};
  gethostname(name.data(), kMaxNameBytes);
  return name.data();
}

std::optional<CatalogSnapshot> make_bootstrap_catalog(const LimiterOptions& options) {
  if (options.budgets_file.empty() && options.expected_agents == 0) return std::nullopt;
  if (options.budgets_file.empty() || options.expected_agents < 1 ||
      options.expected_agents > kMaxExpectedAgents) {
    throw std::invalid_argument(std::format(
        "budgets_file and expected_agents (1 to {}) each need the other", kMaxExpectedAgents));
  }
  return load_bootstrap_catalog(options.budgets_file, options.expected_agents);
}

}  // namespace

void validate_agent_name(std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes) {
    throw std::invalid_argument(std::format("a name must be 1 to {} bytes", kMaxNameBytes));
  }
}

Options to_runtime_options(const LimiterOptions& options) {
  if (!options.name.empty()) validate_agent_name(options.name);
  return {.name = options.name.empty() ? get_host_name() : options.name,
          .link = {net::Url::parse_list(options.coordinator), options.token_file, options.ca_file},
          .data_directory = options.data_directory,
          .bootstrap_catalog = make_bootstrap_catalog(options)};
}

}  // namespace allot::agent::runtime
