#include "tests/unit/core/simulator_fixture.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;

TEST(Concurrency, PermitIsReleasedBySettlementExpiryOrShutdown) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"kind": "concurrency", "limit": 1})");
  const RecordedDecision first = fixture.check(0, {"b"});
  const auto waiting = fixture.send_check(1, {{"b"}}, {.max_wait = 5s, .ticket_ttl = 2s});
  fixture.run_for(1s);
  EXPECT_FALSE(waiting->completed);
  fixture.agents[0].settle(first.ticket.value(), {});
  EXPECT_TRUE(fixture.wait_for_decision(waiting).allowed);
  EXPECT_FALSE(fixture.check(0, {"b"}).allowed);
  fixture.run_for(2s);
  EXPECT_TRUE(fixture.check(0, {"b"}).allowed);
  fixture.agents[0].stop();
  fixture.run_for(kReportInterval);
  EXPECT_TRUE(fixture.check(1, {"b"}).allowed);
}

TEST(Concurrency, DeadAgentsPermitExpiresAfterLeaseAndTicketTtl) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"kind": "concurrency", "limit": 1})");
  EXPECT_TRUE(fixture.check(0, {"b"}, {.ticket_ttl = 10s}).allowed);
  fixture.agents[0].kill();
  fixture.run_for(kLeaseTtl + 10s - 100ms);
  EXPECT_FALSE(fixture.check(1, {"b"}).allowed);
  fixture.run_for(200ms);
  EXPECT_TRUE(fixture.check(1, {"b"}).allowed);
}

TEST(Concurrency, RestoreCountsPermitInUseOnce) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"kind": "concurrency", "limit": 10})");
  const RecordedDecision held = fixture.check(0, {.budget = "b", .cost = Tokens(4)});
  fixture.run_for(3s);
  fixture.coordinator.stop();
  fixture.run_for(kLeaseTtl + 1s);
  fixture.bug_injection.store_drops_agents = true;  // As a backup does.
  fixture.coordinator.start();
  fixture.run_for(3s);
  EXPECT_EQ(fixture.coordinator.get_usage("b").used, Tokens(4));
  fixture.agents[0].settle(held.ticket.value(), {});
  fixture.run_for(1s);
  EXPECT_EQ(fixture.count_allowed_checks(12, {"b"}), 10);
}

}  // namespace
}  // namespace allot::sim
