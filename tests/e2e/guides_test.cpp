// Runs the guides of docs/guides. The `sh` blocks of a guide are one shell session. Each must print
// exactly the `text` block that follows it, or nothing if none does.
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <gtest/gtest.h>

#include <format>

#include "tests/support/api_client.h"
#include "tests/support/process.h"
#include "tests/support/temp_dir.h"

namespace allot::test {
namespace {

struct GuideStep {
  std::string commands;
  std::string output;
};

std::vector<GuideStep> parse_guide_steps(const std::string& guide) {
  std::vector<GuideStep> steps;
  for (absl::string_view block : absl::StrSplit(guide, "\n```")) {
    block = absl::StripTrailingAsciiWhitespace(block);
    if (absl::ConsumePrefix(&block, "sh\n")) {
      steps.push_back({.commands = std::string(block)});
    } else if (absl::ConsumePrefix(&block, "text\n")) {
      steps.at(steps.size() - 1).output = std::string(block) + "\n";
    }
  }
  return steps;
}

// Ends the output of each step with a form feed.
std::string make_guide_script(const std::vector<GuideStep>& steps) {
  std::string script = "PATH=$1:$PATH; cd \"$2\"; trap 'kill $(jobs -p); wait' EXIT\n";
  for (const GuideStep& step : steps) script += step.commands + "\nprintf '\\f'\n";
  return absl::StrReplaceAll(script, {{":7400", std::format(":{}", allocate_port())},
                                      {":7401", std::format(":{}", allocate_port())}});
}

void run_guide(const std::string& guide) {
  const std::vector<GuideStep> steps = parse_guide_steps(read_file(ALLOT_GUIDES "/" + guide));
  ASSERT_FALSE(steps.empty());
  TempDir directory;
  // If a step hangs, `timeout` ends the guide's servers too.
  const CommandResult result =
      run_command({"timeout", std::to_string(kTestTimeout.count() - 1), "bash",
                   directory.write_file("script", make_guide_script(steps)), get_program_path(""),
                   directory.get_path()},
                  {"no_proxy=*"});
  const StringList outputs = absl::StrSplit(result.output, '\f');
  ASSERT_GT(outputs.size(), steps.size())
      << result.output << read_file(directory.get_path("coordinator.log"))
      << read_file(directory.get_path("agent.log"));
  for (std::size_t n = 0; n < steps.size(); ++n) {
    EXPECT_EQ(outputs[n], steps[n].output) << steps[n].commands;
  }
}

TEST(GuidesTest, SaasPlansOutputMatches) { run_guide("saas-plans.md"); }
TEST(GuidesTest, LlmGatewayOutputMatches) { run_guide("llm-gateway.md"); }
TEST(GuidesTest, LoginProtectionOutputMatches) { run_guide("login-protection.md"); }

}  // namespace
}  // namespace allot::test
