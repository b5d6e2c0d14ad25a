#include <absl/cleanup/cleanup.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <iterator>
#include <sstream>

#include "tests/support/api_client.h"
#include "tests/support/process.h"
#include "tests/support/temp_dir.h"

namespace allot::test {
namespace {

using testing::HasSubstr;

const char* const kDemoScript = ALLOT_DEPLOY "/demo.sh";

int parse_dashboard_port(const std::string& output) {
  const std::string before = "The dashboard is at http://127.0.0.1:";
  const std::size_t offset = output.find(before);
  return offset == std::string::npos ? 0 : std::stoi(output.substr(offset + before.size()));
}

std::vector<pid_t> list_child_processes(pid_t parent) {
  std::istringstream ids(run_command({"pgrep", "--parent", std::to_string(parent)}).output);
  return {std::istream_iterator<pid_t>(ids), {}};
}

TEST(Demo, ConcurrentRunsSucceedAndCleanUp) {
  const TempDir logs;
  const TempDir scratch;
  const std::string tmpdir_variable = "TMPDIR=" + scratch.get_path();
  Process first({kDemoScript, "--bin", get_program_path("")}, logs.get_path("first"),
                {tmpdir_variable});
  // SIGKILL would leave the demo's servers running.
  absl::Cleanup stop_demo = [&] {
    first.send_signal(SIGTERM);
    EXPECT_EQ(first.wait_for_exit(), 128 + SIGTERM);
  };
  const auto read_output = [&] { return read_file(logs.get_path("first")); };
  ASSERT_TRUE(wait_until([&] { return parse_dashboard_port(read_output()) != 0; }))
      << read_output();

  const CommandResult second = run_command({kDemoScript, "--once", "--bin", get_program_path("")},
                                           {tmpdir_variable, "ALLOT_THREADS=x"});
  EXPECT_EQ(second.status, 0) << second.output;
  EXPECT_THAT(second.output, HasSubstr("10 of 30 were allowed"));
  EXPECT_THAT(second.output, HasSubstr("agent-3 holds"));
  EXPECT_NE(parse_dashboard_port(second.output), parse_dashboard_port(read_output()));

  const ApiClient coordinator{.port = parse_dashboard_port(read_output())};
  const auto read_allowed_count = [&] {
    return coordinator.get("/v1/budgets/api/usage").parse_json()["counts"]["allowed"].get<int>();
  };
  const int before = read_allowed_count();
  EXPECT_TRUE(wait_until([&] { return read_allowed_count() > before + 100; }));
  EXPECT_EQ(coordinator.get("/").status, 200);

  const std::vector<pid_t> children = list_child_processes(first.get_pid());
  EXPECT_GT(children.size(), 4);
  std::move(stop_demo).Invoke();
  for (const pid_t child : children) EXPECT_NE(kill(child, 0), 0) << child << " still runs";
  EXPECT_TRUE(std::filesystem::is_empty(scratch.get_path()));
}

TEST(Demo, StartupFailureNamesTheProgram) {
  const TempDir empty;
  const CommandResult result = run_command({kDemoScript, "--once", "--bin", empty.get_path()});
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.output, HasSubstr("allot-coordinator did not start"));
}

}  // namespace
}  // namespace allot::test
