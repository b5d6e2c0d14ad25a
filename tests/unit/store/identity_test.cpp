#include "coordinator/store/identity.h"

#include "agent/core/link/shard_router.h"
#include "coordinator/runtime/coordinator_runtime.h"
#include "tests/unit/store/fixtures.h"

// Which stores an agent may switch to, as decided at each end of the link.
namespace allot::coordinator {
namespace {

constexpr StoreId kAgentStore = 2;
constexpr StoreId kOtherStore = 4;
constexpr StoreId kMigratedStore = 3;
constexpr WallTime kWallNow(1000s);

TEST(StoreChange, OtherStoreNeedsEventAfterLastContact) {
  const StoreBinding binding{kMigratedStore, true, 10s};
  EXPECT_FALSE(may_replace_catalog({kOtherStore}, true, binding, kWallNow));
  for (const auto event :
       {&StoreIdentity::bootstrapped_at, &StoreIdentity::restored_at, &StoreIdentity::adopted_at}) {
    const auto is_accepted = [&](Duration event_age, bool store_has_budgets) {
      StoreIdentity identity{kOtherStore};
      identity.*event = kWallNow - event_age;
      return may_replace_catalog(identity, store_has_budgets, binding, kWallNow);
    };
    EXPECT_TRUE(is_accepted(10s - 1us, true));
    EXPECT_FALSE(is_accepted(10s, true));
    EXPECT_FALSE(is_accepted(-1us, true)) << "a wall clock that stepped back gives no age";
    EXPECT_EQ(is_accepted(1s, false), event == &StoreIdentity::adopted_at);
  }
}

TEST(StoreChange, SameStoreAndCatalogWithoutBudgetsAreAlwaysAccepted) {
  EXPECT_TRUE(may_replace_catalog({kAgentStore}, false, {kAgentStore, true}, kWallNow));
  EXPECT_TRUE(may_replace_catalog({kOtherStore}, false, {kAgentStore, false}, kWallNow));
  EXPECT_TRUE(may_replace_catalog({kOtherStore}, false, Hello().store, kWallNow));
}

TEST(StoreChange, CatalogWithoutIdIsReplacedOnlyByStoreWithBudgets) {
  const StoreBinding binding{0, true, kForever};
  EXPECT_TRUE(may_replace_catalog({kOtherStore}, true, binding, kWallNow));
  EXPECT_FALSE(may_replace_catalog({kOtherStore}, false, binding, kWallNow));
}

TEST(StoreChange, BackupWithoutIdIsNoCopyOfStoreCreatedWithId) {
  EXPECT_FALSE(may_replace_catalog(make_restored_identity(0, kWallNow), true,
                                   {kAgentStore, true, 10s}, kWallNow));
}

TEST(RejectedAgentTable, AgentIsListedOnceUntilRetentionEnds) {
  RejectedAgentTable table;
  const Hello hello{.incarnation = 1, .name = "a"};
  EXPECT_TRUE(table.record_rejection(hello, Time(1s)));
  EXPECT_FALSE(table.record_rejection(hello, Time(2s)));
  const Time expiry = Time(2s) + kRejectionRetention;
  EXPECT_EQ(table.list_agents(expiry - 1us).size(), 1);
  EXPECT_TRUE(table.list_agents(expiry).empty());
  EXPECT_TRUE(table.record_rejection(hello, expiry));
}

TEST(RejectedAgentTable, FullTableIgnoresNewAgents) {
  RejectedAgentTable table;
  for (Incarnation id = 1; id <= kMaxRejectedAgents; ++id)
    table.record_rejection({.incarnation = id}, Time(1s));
  const Hello extra{.incarnation = kMaxRejectedAgents + 1};
  EXPECT_FALSE(table.record_rejection(extra, Time(1s)));
  table.erase(1);
  EXPECT_TRUE(table.record_rejection(extra, Time(1s)));
}

class AgentStoreTest : public testing::Test {
 protected:
  // Returns whether the agent accepts a HelloAck, whose frame has one budget on the catalog link.
  bool connect_link(agent::LinkId link, StoreId store_id, bool is_catalog_complete = true) {
    router_.close(link);
    router_.handle_connect(link, now_);
    CoordinatorFrame frame{
        .hello_ack = HelloAck{.replaces_catalog = true, .store_id = store_id},
        .catalog_deltas = {BudgetDelta{"a", 1, 1, make_budget_record("a", 1).revisions[0].budget}},
        .catalog_version = is_catalog_complete ? 1U : 0U,
        .shard_map = ShardMap{.coordinator_urls = {"http://member"}}};
    return router_.handle_frame(link, frame, now_);
  }

  Time now_{100s};
  agent::Catalog catalog_{1};
  agent::ShardRouter router_{{.incarnation = 1}, catalog_, now_};
};

TEST_F(AgentStoreTest, BindingChangesOnlyWithCompleteCatalog) {
  EXPECT_EQ(router_.get_store_binding(now_), (StoreBinding{0, false, kForever}));
  ASSERT_TRUE(connect_link(agent::kCatalogLink, kAgentStore));
  now_ += 7s;
  EXPECT_FALSE(connect_link(agent::kCatalogLink, kOtherStore, false));
  EXPECT_EQ(router_.get_store_binding(now_), (StoreBinding{kAgentStore, true, 7s}));
  ASSERT_TRUE(connect_link(agent::kCatalogLink, kOtherStore));
  EXPECT_EQ(router_.get_store_binding(now_), (StoreBinding{kOtherStore, true, 0s}));
}

TEST_F(AgentStoreTest, CatalogFromFileIsReplacedOnlyByStoreWithBudgetsOrByAdoption) {
  agent::Options options{.incarnation = 1};
  options.catalog.emplace().emplace_back(
      BudgetDelta{"a", 1, 1, make_budget_record("a", 1).revisions[0].budget});
  agent::Catalog catalog{1};
  const StoreBinding binding = agent::ShardRouter(options, catalog, now_).get_store_binding(now_);
  EXPECT_EQ(binding, (StoreBinding{0, true, kForever}));
  EXPECT_FALSE(may_replace_catalog({kOtherStore}, false, binding, kWallNow));
  EXPECT_TRUE(may_replace_catalog({kOtherStore}, true, binding, kWallNow));
  EXPECT_TRUE(
      may_replace_catalog({.id = kOtherStore, .adopted_at = kWallNow}, false, binding, kWallNow));
}

TEST_F(AgentStoreTest, ShardLinksToPreviousStoreAreClosed) {
  ASSERT_TRUE(connect_link(agent::kCatalogLink, kAgentStore) && connect_link(1, kAgentStore));
  ASSERT_TRUE(connect_link(agent::kCatalogLink, kOtherStore));
  EXPECT_FALSE(router_.get_session(1).is_open());
  EXPECT_FALSE(connect_link(1, kAgentStore));
  EXPECT_TRUE(router_.has_store_mismatch());
  EXPECT_TRUE(connect_link(1, kOtherStore));
  EXPECT_FALSE(router_.has_store_mismatch());
}

}  // namespace
}  // namespace allot::coordinator
