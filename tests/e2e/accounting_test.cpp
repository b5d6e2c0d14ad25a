#include <gmock/gmock.h>

#include <filesystem>

#include "tests/support/standalone_deployment.h"

// Acknowledged charges, through stops and crashes of real processes.
namespace allot::test {
namespace {

using testing::HasSubstr;

void put_quota(const StandaloneDeployment& fleet, int max_keys = 100) {
  fleet.put_budget("quota",
                   {{"limit", 0}, {"burst", 1000}, {"per_key", true}, {"max_keys", max_keys}});
  ASSERT_EQ(fleet.agents[0].check_with_retry("budget=quota&key=a&peek=true").status, 200);
}

void charge_quota(const AgentServer& agent, const std::string& key, int cost) {
  ASSERT_EQ(agent.post("/v1/charge", {{"budget", "quota"}, {"key", key}, {"cost", cost}}).status,
            200);
}

int get_used_tokens(const StandaloneDeployment& fleet, const std::string& key) {
  return fleet.coordinator.get("/v1/budgets/quota/usage?key=" + key).parse_json().at("used");
}

bool has_ledger_file(const std::string& directory) {
  return std::ranges::any_of(std::filesystem::directory_iterator(directory),
                             [](const auto& file) { return file.path().extension() == ".ledger"; });
}

TEST(UnreportedSpending, SurvivesAgentStopAndCrashWithData) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    const TempDir directory;
    const std::string data = directory.get_path("agent");
    StandaloneDeployment fleet(1, {"--data", data});
    put_quota(fleet);
    fleet.coordinator.stop();
    charge_quota(fleet.agents[0], "a", 500);
    ASSERT_TRUE(signal == SIGTERM || wait_until([&] { return has_ledger_file(data); }));
    fleet.agents[0].stop(signal);
    fleet.agents[0].start("/healthz");
    fleet.coordinator.start();
    EXPECT_TRUE(wait_until([&] { return !has_ledger_file(data); }));
    EXPECT_EQ(get_used_tokens(fleet, "a"), 500) << "signal " << signal;
  }
}

TEST(UnreportedSpending, IsLoggedAsLostWithoutData) {
  StandaloneDeployment fleet(1);
  put_quota(fleet);
  fleet.coordinator.stop();
  charge_quota(fleet.agents[0], "a", 500);
  fleet.agents[0].stop();
  EXPECT_THAT(fleet.agents[0].read_log(),
              HasSubstr("error no coordinator has confirmed 500 spent and 0 refunded tokens"));
}

TEST(UnreportedSpending, IsLoggedAndCountedWhenDroppedAtTwiceMaxKeys) {
  StandaloneDeployment fleet(1);
  put_quota(fleet, 1);
  for (const std::string key : {"a", "b"}) {
    charge_quota(fleet.agents[0], key, 5);
    ASSERT_TRUE(wait_until([&] { return get_used_tokens(fleet, key) == 5; }));
  }
  charge_quota(fleet.agents[0], "c", 7);
  EXPECT_TRUE(fleet.coordinator.wait_for_log("dropped charges of 7 tokens"));
  EXPECT_EQ(fleet.coordinator.read_metric("allot_tokens_dropped_total"), 7);
}

}  // namespace
}  // namespace allot::test
