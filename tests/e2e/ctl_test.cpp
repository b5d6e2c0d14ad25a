
#include <filesystem>
#include <format>

#include "common/wire/protocol_constants.h"
#include "coordinator/store/sqlite/sqlite_store.h"
#include "tests/e2e/coordinator_fixture.h"
#include "tests/support/certificate.h"
#include "tests/support/standalone_deployment.h"

namespace allot::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr int kErrorExitCode = 3;

MATCHER_P2(exits_with, status, text, "") {
  *result_listener << arg.status << ' ' << arg.output;
  return arg.status == status && arg.output.contains(text);
}

class CtlTest : public testing::Test {
 protected:
  CommandResult run_ctl(const StringList& arguments) {
    return run_allotctl(fleet_.coordinator.get_url(), arguments);
  }
  // Expects exit code 0, and returns the output.
  std::string run_ctl_successfully(const StringList& arguments) {
    const CommandResult result = run_ctl(arguments);
    EXPECT_EQ(result.status, 0) << result.output;
    return result.output;
  }
  Json get_budget(const std::string& name) {
    return Json::parse(run_ctl_successfully({"get", name, "--json"}));
  }
  std::string write_budgets_file(std::string_view text) {
    return fleet_.directory.write_file("budgets.yaml", text);
  }
  std::string get_path(const std::string& name) { return fleet_.directory.get_path(name); }
  StringList list_override_keys(const std::string& name) {
    const Json list = Json::parse(run_ctl_successfully({"--json", "override", name}));
    StringList keys;
    for (const Json& entry : list.at("overrides")) keys.push_back(entry.at("key"));
    return keys;
  }

  StandaloneDeployment fleet_{0};
};

TEST_F(CtlTest, SetChangesOnlyGivenFields) {
  EXPECT_THAT(run_ctl_successfully({"set", "api", "1000/s", "--burst", "2000", "--per-key"}),
              HasSubstr("3,000"));
  run_ctl_successfully({"set", "api", "--tier", "pro=2M/day", "--on-outage", "deny"});
  Json expected = get_budget("api");
  EXPECT_EQ(expected["tiers"]["pro"], Json({{"limit", 2'000'000}, {"per", "day"}}));
  run_ctl_successfully({"set", "api", "5/min"});
  expected.update({{"limit", 5}, {"per", "min"}, {"burst", 2000}, {"per_key", true}});
  EXPECT_EQ(get_budget("api"), expected);

  EXPECT_THAT(run_ctl({"set", "api", "--kind", "fixed_window"}),
              exits_with(kErrorExitCode, "add --force"));
  run_ctl_successfully(
      {"set", "api", "--kind", "fixed_window", "--no-tier", "pro", "--no-per-key", "--force"});
  EXPECT_EQ(get_budget("api")["per_key"], false);
  EXPECT_FALSE(get_budget("api").contains("tiers"));
}

TEST_F(CtlTest, SetFormatsUnitOnlyPeriod) {
  EXPECT_THAT(run_ctl_successfully({"set", "api", "1/h"}), HasSubstr("At most 2 pass in 1h "));
  EXPECT_THAT(run_ctl_successfully({"set", "api", "1/day"}),
              HasSubstr("At most 2 pass in one day "));
}

TEST_F(CtlTest, DefaultBurstTracksLimit) {
  const std::map<std::string, int> rates{{"2.5k/s", 2500}, {"1,000/15m", 1000}, {"7", 7}};
  for (const auto& [rate, limit] : rates) {
    run_ctl_successfully({"set", "api", rate});
    EXPECT_EQ(get_budget("api")["burst"], limit);
  }
}

TEST_F(CtlTest, ErrorsSuggestFixAndChangeNothing) {
  for (const char* rate : {"fast", "1.5/s", "1,5k/s", "1.000/s", "5m", "9e15/s", ""}) {
    EXPECT_THAT(run_ctl({"set", "api", rate}), exits_with(kErrorExitCode, "such as 1000")) << rate;
  }
  EXPECT_THAT(run_ctl({"set", "api", "5/fortnight"}), exits_with(kErrorExitCode, "per"));
  EXPECT_THAT(run_ctl({"set", "api", "--shadow"}), exits_with(kErrorExitCode, "give its rate"));
  EXPECT_THAT(run_ctl({"set", "a/../b", "1/s"}), exits_with(kErrorExitCode, "the name"));
  EXPECT_THAT(run_ctl({"delete", "api"}), exits_with(kErrorExitCode, "allotctl list"));
  EXPECT_THAT(run_ctl({"frobnicate"}), exits_with(kErrorExitCode, "frobnicate"));
  EXPECT_EQ(run_ctl_successfully({"--json", "list"}), "{\"budgets\":[]}\n");
  fleet_.coordinator.stop();
  EXPECT_THAT(run_ctl({"list"}), exits_with(kErrorExitCode, "is it running"));
}

TEST_F(CtlTest, CheckUsageAndResetAgree) {
  const std::string agent = fleet_.add_agent({"--name", "edge"}).get_url();
  const auto check = [&](const char* cost) {
    return run_ctl({"--agent", agent, "check", "api", "--key", "a&b =", "--cost", cost});
  };
  run_ctl_successfully({"set", "api", "10/day", "--per-key"});
  EXPECT_THAT(check("8"), exits_with(0, "allowed"));
  EXPECT_THAT(check("3"), exits_with(1, "retry in"));
  EXPECT_THAT(check("0"), exits_with(kErrorExitCode, "cost"));
  EXPECT_THAT(run_ctl_successfully({"usage", "api"}),
              testing::ContainsRegex("\"a&b =\" +10 +8 +2 "));
  EXPECT_THAT(run_ctl_successfully({"top"}),
              testing::ContainsRegex("api [0-9. ]+\"a&b =\" +10/day +8 +2 "));
  EXPECT_THAT(run_ctl_successfully({"agents"}), testing::ContainsRegex("edge .* connected"));

  EXPECT_THAT(run_ctl({"reset", "api"}), exits_with(kErrorExitCode, "--all"));
  EXPECT_THAT(run_ctl({"reset", "api", "--key", ""}), exits_with(kErrorExitCode, "a key must be"));
  run_ctl_successfully({"reset", "api", "--key", "a&b ="});
  EXPECT_TRUE(wait_until([&] { return check("10").status == 0; }));

  run_ctl_successfully({"set", "slow", "1/500ms"});
  for (int n = 0; n < 2; ++n)
    run_ctl_successfully({"--agent", agent, "check", "slow", "--wait", "20s"});
}

TEST_F(CtlTest, ControlCharactersInKeysAreEscaped) {
  run_ctl_successfully({"set", "api", "1/s", "--per-key"});
  for (const char* key : {"\x1b[2J\r\n", "\xc2\x9b!", "\xff\x9b"}) {
    run_ctl_successfully({"override", "api", key, "--unlimited"});
  }
  for (const StringList& arguments :
       {StringList{"override", "api"}, {"override", "api", "--json"}, {"export"}}) {
    EXPECT_EQ(run_ctl_successfully(arguments).find_first_of("\x1b\r\x9b"), std::string::npos);
  }
  EXPECT_THAT(run_ctl_successfully({"override", "api"}), HasSubstr(R"("\xff\x9b")"));
  run_ctl_successfully({"override", "api", "\xff\x9b", "--delete"});
  EXPECT_THAT(run_ctl({"override", "api", "\xff\x9b"}), exits_with(kErrorExitCode, "no override"));
}

TEST_F(CtlTest, ApplyPrintsDiff) {
  run_ctl_successfully({"set", "old", "1/s"});
  run_ctl_successfully({"set", "api", "5/s", "--per-key"});
  run_ctl_successfully({"override", "api", "kept", "7/s"});
  const std::string budgets_file = write_budgets_file(
      "\xEF\xBB\xBF"
      "budgets:\r\n  new: {limit: 1}\r\n  api: {limit: 9, per_key: true, overrides: {k: {limit: "
      "2}}}\r\n");
  const CommandResult dry_run = run_ctl({"apply", budgets_file, "--dry-run", "--prune"});
  EXPECT_EQ(dry_run.status, 2);
  EXPECT_THAT(dry_run.output, AllOf(HasSubstr("+ new"), HasSubstr("limit: 5 -> 9"),
                                    HasSubstr("- old"), HasSubstr("+ override k")));
  EXPECT_EQ(get_budget("api")["limit"], 5);

  run_ctl_successfully({"apply", budgets_file});
  EXPECT_THAT(run_ctl_successfully({"apply", budgets_file, "--dry-run"}),
              HasSubstr("Nothing to change"));
  run_ctl_successfully({"get", "old"});
  run_ctl_successfully({"apply", budgets_file, "--prune"});
  EXPECT_THAT(run_ctl_successfully({"list"}), Not(HasSubstr("old")));
  EXPECT_THAT(run_ctl_successfully({"override", "api", "kept"}), HasSubstr("7/s"));
}

TEST_F(CtlTest, ApplyIsAtomic) {
  run_ctl_successfully({"set", "api", "5/s"});
  run_ctl_successfully({"apply", write_budgets_file("budgets: {api: {limit: 5}}"), "--dry-run"});
  const std::string before = run_ctl_successfully({"export"});
  EXPECT_THAT(run_ctl({"apply", write_budgets_file("budgets:\n  a: {limit: 1}\n  b: {limt: 1}\n")}),
              exits_with(kErrorExitCode, "budgets.yaml:3"));
  EXPECT_THAT(run_ctl({"apply", write_budgets_file(""), "--prune"}),
              exits_with(kErrorExitCode, "budgets"));
  const std::string rekeyed = write_budgets_file(
      "budgets: {a: {limit: 1}, api: {limit: 5, per_key: true, overrides: {k: {unlimited: "
      "true}}}}");
  EXPECT_THAT(run_ctl({"apply", rekeyed}), exits_with(kErrorExitCode, "add --force"));
  EXPECT_EQ(run_ctl_successfully({"export"}), before);
  run_ctl_successfully({"apply", rekeyed, "--force"});
  EXPECT_THAT(run_ctl_successfully({"override", "api", "k"}), HasSubstr("unlimited"));
}

TEST_F(CtlTest, NullBudgetsIsRejectedButNullOverridesIsEmpty) {
  const std::string text =
      "budgets:\n  api:\n    limit: 5\n    per_key: true\n    overrides:\n      k: {limit: 1}\n";
  run_ctl_successfully({"apply", write_budgets_file(text)});
  const std::string before = run_ctl_successfully({"export"});
  EXPECT_THAT(run_ctl({"apply", write_budgets_file("budgets:\n"), "--prune", "--force"}),
              exits_with(kErrorExitCode, "may be truncated"));
  EXPECT_EQ(run_ctl_successfully({"export"}), before);
  run_ctl_successfully(
      {"apply", write_budgets_file(text.substr(0, text.find("      k:"))), "--prune"});
  EXPECT_EQ(list_override_keys("api"), StringList{});
}

// A fixed window could end during a test, so the periods are those of token buckets.
const Json kQuotas = Json::parse(R"({"budgets": {
    "shared": {"limit": 10, "per": "1h"},
    "idle": {"limit": 10, "per": "30d", "per_key": true},
    "brief": {"limit": 10, "per": "59m"},
    "prepaid": {"limit": 0, "burst": 1000},
    "slow": {"limit": 1, "burst": 10, "per": "59m"},
    "idle_local": {"limit": 10, "per": "30d", "enforcement": "local"},
    "local": {"limit": 10, "per": "30d", "enforcement": "local"},
    "daily": {"limit": 10, "per": "30d", "per_key": true, "overrides": {"idle": {"limit": 10}}},
    "plans": {"limit": 10, "per_key": true,
              "tiers": {"pro": {"limit": 10, "per": "30d"}, "idle": {"limit": 10, "per": "30d"}},
              "overrides": {"vip": {"limit": 10, "per": "7d"}, "idle": {"limit": 10, "per": "7d"}}}
    }})");

class DiscardTest : public CtlTest {
 protected:
  void SetUp() override {
    run_ctl_successfully({"apply", write_budgets_file(kQuotas.dump())});
    const AgentServer& agent = fleet_.add_agent();
    for (const char* query : {"shared", "brief", "prepaid", "slow", "local", "daily&key=a",
                              "plans&key=b&tier=pro", "plans&key=vip"}) {
      ASSERT_EQ(agent.check_with_retry(std::format("cost=8&budget={}", query)).status, 200);
    }
  }
  // `patch` is a JSON merge patch of the budgets in kQuotas.
  std::string write_patched_file(const char* patch) {
    Json document = kQuotas;
    document["budgets"].merge_patch(Json::parse(patch));
    return write_budgets_file(document.dump());
  }
};

TEST_F(DiscardTest, ApplyNeedsForceToDiscardUsage) {
  const std::vector<std::pair<const char*, std::string>> cases{
      {R"({"daily": null})",
       R"(deleting the budget daily discards recorded usage (8 used by the key "a"))"},
      {R"({"shared": null})", "deleting the budget shared"},
      {R"({"plans": null})", "deleting the budget plans"},
      {R"({"local": null})", "deleting the budget local"},
      {R"({"idle_local": null})", "deleting the budget idle_local"},
      {R"({"prepaid": null})", "deleting the budget prepaid"},
      {R"({"slow": null})", "deleting the budget slow"},
      {R"({"prepaid": {"limit": 1}})", "refilling prepaid over 100 times faster"},
      {R"({"daily": {"limit": 1001}})", "refilling daily over 100 times faster"},
      {R"({"plans": {"overrides": {"vip": {"limit": 1001}}}})", "refilling plans"},
      {R"({"daily": {"per": "m"}})", "period of daily from 30d to m"},
      {R"({"daily": {"per": "29d"}})", "period of daily from 30d to 29d"},
      {R"({"daily": {"enforcement": "local"}})", "enforcement of daily to local"},
      {R"({"local": {"enforcement": null}})", "enforcement of local from local"},
      {R"({"daily": {"overrides": {"a": {"limit": 1, "per": "s"}}}})", "from 30d to s (override)"},
      {R"({"plans": {"tiers": {"pro": {"per": "1h"}}}})", "from 30d (tier pro) to 1h (tier pro)"},
      {R"({"plans": {"tiers": {"pro": null}}})", "from 30d (tier pro) to 1s"},
      {R"({"plans": {"overrides": {"vip": {"per": null}}}})", "7d (override) to 1s (override)"},
      {R"({"plans": {"overrides": {"vip": null}}})", "from 7d (override) to 1s"},
  };
  const std::string before = run_ctl_successfully({"export"});
  for (const auto& [patch, expected_error] : cases) {
    const std::string changed = write_patched_file(patch);
    EXPECT_THAT(run_ctl({"apply", changed, "--prune"}),
                AllOf(exits_with(kErrorExitCode, expected_error),
                      exits_with(kErrorExitCode, "add --force")));
    EXPECT_THAT(run_ctl({"apply", changed, "--prune", "--dry-run"}),
                AllOf(exits_with(2, expected_error), exits_with(2, "Needs --force")));
  }
  EXPECT_EQ(run_ctl_successfully({"export"}), before);
  EXPECT_THAT(fleet_.coordinator.send_request("POST", "/v1/apply?prune=true", "budgets: {}"),
              is_problem(409, "add ?force=true"));
  EXPECT_THAT(
      run_ctl_successfully({"apply", write_budgets_file("budgets: {}"), "--prune", "--force"}),
      HasSubstr("9 deleted"));
}

TEST_F(DiscardTest, ApplyNeedsNoForceToKeepUsageOrToDiscardNone) {
  for (const char* patch : {
           R"({"idle": null, "brief": null})",
           R"({"daily": {"limit": 1000}, "brief": {"limit": 5000}, "idle": {"limit": 5000}})",
           R"({"prepaid": {"burst": 2000}, "slow": {"per": "30m"}})",
           R"({"daily": {"per": "60d", "limit": 20, "enforcement": "exact"}})",
           R"({"daily": {"per": "m", "overrides": {"a": {"limit": 10, "per": "30d"}}}})",
           R"({"daily": {"overrides": {"idle": {"per": "s"}}}})",
           R"({"plans": {"tiers": {"idle": null}, "overrides": {"idle": null}}})",
           R"({"plans": {"per": "30d", "tiers": {"pro": null}, "overrides": {"vip": null}}})",
       }) {
    EXPECT_THAT(run_ctl({"apply", write_patched_file(patch), "--prune", "--dry-run"}),
                AllOf(exits_with(2, "Dry run"), Not(exits_with(2, "--force"))))
        << patch;
  }
  // Without --prune, the override stays.
  run_ctl_successfully(
      {"apply", write_patched_file(R"({"plans": {"limit": 9, "overrides": null}})")});
  run_ctl_successfully({"reset", "daily", "--all"});
  EXPECT_THAT(run_ctl_successfully(
                  {"apply", write_patched_file(R"({"daily": null, "brief": null})"), "--prune"}),
              HasSubstr("2 deleted"));
}

std::string make_file_with_overrides(const StringList& keys) {
  Json overrides = Json::object();
  for (const std::string& key : keys) overrides[key] = {{"limit", 7}};
  return Json{{"budgets", {{"api", {{"limit", 5}, {"per_key", true}, {"overrides", overrides}}}}}}
      .dump();
}

TEST_F(CtlTest, PruneDeletesOnlyOverridesThatAFileSet) {
  run_ctl_successfully(
      {"apply", write_budgets_file(make_file_with_overrides({"kept", "mistake", "rewritten"}))});
  for (const char* key : {"billing", "rewritten"})
    run_ctl_successfully({"override", "api", key, "7"});
  run_ctl_successfully({"override", "api", "replaced", "1"});
  run_ctl_successfully({"apply", write_budgets_file(make_file_with_overrides({"replaced"}))});
  EXPECT_THAT(run_ctl_successfully(
                  {"apply", write_budgets_file(run_ctl_successfully({"export"})), "--prune"}),
              HasSubstr("Nothing to change"));
  fleet_.coordinator.stop();
  fleet_.coordinator.start();

  const std::string rolled_back = write_budgets_file(make_file_with_overrides({"kept"}));
  EXPECT_THAT(run_ctl_successfully({"apply", rolled_back}), HasSubstr("Nothing to change"));
  EXPECT_THAT(
      run_ctl({"apply", rolled_back, "--prune", "--dry-run"}),
      AllOf(exits_with(2, "- override mistake: 7"), exits_with(2, "0 overrides set, 1 deleted")));
  run_ctl_successfully({"apply", rolled_back, "--prune"});
  EXPECT_EQ(list_override_keys("api"), (StringList{"billing", "kept", "replaced", "rewritten"}));
  run_ctl_successfully({"apply", rolled_back, "--prune", "--dry-run"});
}

TEST_F(CtlTest, PruneDeletesOverridesFromTheStartupFileInSeveralBatches) {
  StringList keys;
  for (int n = 0; n < 3000; ++n) keys.push_back(std::to_string(n));
  fleet_.coordinator.stop();
  fleet_.coordinator.flags.append_range(
      StringList{"--budgets", write_budgets_file(make_file_with_overrides(keys))});
  fleet_.coordinator.start();
  EXPECT_THAT(run_ctl_successfully(
                  {"apply", write_budgets_file(make_file_with_overrides({"5", "999"})), "--prune"}),
              AllOf(HasSubstr("and 2,978 more overrides"), HasSubstr("2,998 deleted")));
  EXPECT_EQ(list_override_keys("api"), (StringList{"5", "999"}));
}

TEST_F(CtlTest, SourcelessOverrideIsPrunedOnlyAfterFileListsIt) {
  const std::string without_overrides = make_file_with_overrides({});
  run_ctl_successfully({"apply", write_budgets_file(without_overrides)});
  fleet_.coordinator.stop();
  {
    const auto store = open_sqlite_store(get_path("store"), coordinator::BootInfo::read_current());
    const coordinator::Snapshot snapshot = store->take_snapshot();
    store->commit({.clean_shutdown = true,
                   .generation = snapshot.generation,
                   .overrides = {{"api", "billing", LimitSpec{Tokens(7)}},
                                 {"api", "listed", LimitSpec{Tokens(7)}}}});
  }
  fleet_.coordinator.start();
  run_ctl_successfully({"apply", write_budgets_file(run_ctl_successfully({"export"}))});
  EXPECT_THAT(run_ctl_successfully({"apply", write_budgets_file(without_overrides), "--prune"}),
              HasSubstr("Nothing to change"));
  const std::string listing = write_budgets_file(make_file_with_overrides({"listed"}));
  EXPECT_THAT(run_ctl_successfully({"apply", listing, "--prune", "--dry-run"}),
              HasSubstr("Would mark 1 override"));
  run_ctl_successfully({"apply", listing, "--prune"});
  run_ctl_successfully({"apply", write_budgets_file(without_overrides), "--prune"});
  EXPECT_EQ(list_override_keys("api"), StringList{"billing"});
}

TEST_F(CtlTest, ChargeDeniedCountsAsChange) {
  const std::string by_default =
      "budgets: {api: {limit: 5, envoy: {domain: d, descriptor: [{key: k}]}}}";
  run_ctl_successfully({"apply", write_budgets_file(by_default)});
  run_ctl_successfully({"set", "api", "--no-charge-denied"});
  EXPECT_EQ(get_budget("api")["envoy"]["charge_denied"], false);
  EXPECT_THAT(run_ctl_successfully({"get", "api"}), HasSubstr("charge_denied"));
  run_ctl_successfully(
      {"apply", write_budgets_file(run_ctl_successfully({"export"})), "--dry-run"});
  EXPECT_THAT(run_ctl({"apply", write_budgets_file(by_default), "--dry-run"}),
              exits_with(2, "charge_denied"));
  run_ctl_successfully({"set", "api", "--charge-denied"});
  run_ctl_successfully({"apply", write_budgets_file(by_default), "--dry-run"});
  EXPECT_THAT(run_ctl({"set", "other", "1/s", "--charge-denied"}),
              exits_with(kErrorExitCode, "no `envoy`"));
}

TEST_F(CtlTest, ExportRoundTrips) {
  fleet_.put_budget("null", Json::parse(R"({"limit": 5, "per": "month", "kind": "fixed_window",
      "time_zone": "Asia/Tokyo", "per_key": true, "tiers": {"true": {"unlimited": true}},
      "envoy": {"domain": "é\u0085: #", "descriptor": [{"key": "user"}]}})"));
  fleet_.put_budget("007", {{"limit", 1}, {"kind", "concurrency"}});
  for (const std::string& key :
       StringList{"<<", "~", "a: \"b\\", "😀\xe2\x80\xa8", std::string(512, '\1')}) {
    run_ctl_successfully({"override", "null", key, "3/h"});
  }
  for (const StringList& arguments : {StringList{"export"}, {"export", "--json"}}) {
    const std::string exported = run_ctl_successfully(arguments);
    StandaloneDeployment other(0);
    EXPECT_THAT(run_allotctl(other.coordinator.get_url(), {"apply", write_budgets_file(exported)}),
                exits_with(0, "5 overrides"));
    EXPECT_EQ(run_allotctl(other.coordinator.get_url(), arguments).output, exported);
    run_ctl_successfully({"apply", write_budgets_file(exported), "--dry-run"});
  }
}

TEST_F(CtlTest, OnlyApplyAcceptsLargeBody) {
  std::string text = "budgets:\n  api:\n    limit: 1\n    per_key: true\n    overrides:\n";
  for (int n = 0; n < 6000; ++n) text += std::format("      key{}: {{limit: {}}}\n", n, n);
  EXPECT_THAT(run_ctl_successfully({"apply", write_budgets_file(text)}),
              HasSubstr("6,000 overrides set"));
  EXPECT_EQ(Json::parse(run_ctl_successfully({"--json", "override", "api"}))["overrides"].size(),
            6000);
  for (const char* head : {"PUT /v1/budgets/a HTTP/1.1\r\nContent-Length: 200000\r\n\r\n",
                           "POST /v1/apply HTTP/1.1\r\nContent-Length: 70000000\r\n\r\n"}) {
    EXPECT_THAT(fleet_.coordinator.send_raw_request(head), testing::StartsWith("HTTP/1.1 413"));
  }
}

TEST_F(CtlTest, RestoredStoreKeepsUsage) {
  fleet_.add_agent();
  const std::string head = "budgets:\n  api:\n    limit: 5\n    per: day\n    per_key: true\n";
  run_ctl_successfully(
      {"apply", write_budgets_file(head + "    overrides: {from_file: {limit: 1}}")});
  run_ctl_successfully({"override", "api", "vip", "9/day"});
  ASSERT_EQ(fleet_.count_allowed_checks(3, "budget=api&key=a"), 3);
  const std::string exported = run_ctl_successfully({"export"});
  run_ctl_successfully({"backup", get_path("backup")});
  EXPECT_EQ(fs::status(get_path("backup")).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  run_ctl_successfully({"delete", "api"});
  fleet_.agents.clear();
  fleet_.coordinator.stop();

  EXPECT_THAT(run_command({get_program_path("allot-coordinator"), "--listen", "127.0.0.1:0",
                           "--data", get_path("store"), "--restore", get_path("backup")}),
              exits_with(1, "already exists"));
  fleet_.coordinator.flags = {"--data", get_path("new"), "--restore", get_path("backup")};
  const auto started_at = std::chrono::steady_clock::now();
  fleet_.coordinator.start();
  EXPECT_GE(std::chrono::steady_clock::now() - started_at, kLeaseTtl)
      << "old leases may still be valid";
  EXPECT_EQ(run_ctl_successfully({"--json", "agents"}), "{\"agents\":[],\"lost\":[]}\n");
  EXPECT_EQ(run_ctl_successfully({"export"}), exported);
  fleet_.add_agent();
  EXPECT_EQ(fleet_.count_allowed_checks(5, "budget=api&key=a"), 2);
  run_ctl_successfully({"apply", write_budgets_file(exported)});
  run_ctl_successfully({"apply", write_budgets_file(head), "--prune"});
  EXPECT_EQ(list_override_keys("api"), StringList{"vip"});
}

TEST_F(CtlTest, InvalidBackupCreatesNothingAndBackupOverwritesOnlyBackups) {
  run_ctl_successfully({"set", "api", "5/day"});
  for (int n = 0; n < 2; ++n) run_ctl_successfully({"backup", get_path("backup")});
  const std::string backup = read_file(get_path("backup"));
  for (const std::string& invalid_backup :
       {backup.substr(0, backup.size() - 16), std::string("budgets: {}")}) {
    EXPECT_THAT(run_command({get_program_path("allot-coordinator"), "--listen", "127.0.0.1:0",
                             "--data", get_path("new"), "--restore",
                             fleet_.directory.write_file("bad", invalid_backup)}),
                exits_with(1, "cannot use the backup"));
    EXPECT_FALSE(fs::exists(get_path("new")));
  }
  EXPECT_THAT(run_ctl({"backup", get_path("store/allot.db")}),
              exits_with(kErrorExitCode, "is not a backup"));
  EXPECT_THAT(fleet_.coordinator.send_request("POST", "/v1/backup?after=1"),
              is_problem(410, "start another"));
}

TEST(CtlAccessTest, UsesTokensAndTls) {
  TempDir directory;
  const Certificate certificate = make_certificate(directory, "server", "IP:127.0.0.1");
  const std::string admin = directory.write_file("admin", "admin-token-0123456789\n");
  const std::string read = directory.write_file("read", "read-token-0123456789\r\n");
  Server server("allot-coordinator", {"--data", directory.get_path("data"), "--admin-token-file",
                                      admin, "--read-token-file", read, "--tls-cert",
                                      certificate.cert_file, "--tls-key", certificate.key_file});
  server.ca_file = certificate.cert_file;
  server.start();
  const auto run_with_token = [&](const std::string& token, StringList arguments) {
    arguments.insert(arguments.end(), {"--ca-file", server.ca_file, "--token-file", token});
    return run_allotctl(server.get_url(), arguments);
  };
  const std::string file = directory.write_file("budgets.yaml", "budgets: {api: {limit: 1}}");
  EXPECT_THAT(run_allotctl(server.get_url(), {"list"}), exits_with(kErrorExitCode, "--ca-file"));
  EXPECT_THAT(run_with_token(read, {"apply", file, "--dry-run"}), exits_with(2, "+ api"));
  EXPECT_THAT(run_with_token(read, {"apply", file}), exits_with(kErrorExitCode, "an admin token"));
  EXPECT_THAT(run_with_token(read, {"backup", directory.get_path("backup")}),
              exits_with(kErrorExitCode, "an admin token"));
  EXPECT_FALSE(fs::exists(directory.get_path("backup")));
  EXPECT_THAT(run_with_token(admin, {"apply", file}), exits_with(0, "Applied"));
  EXPECT_THAT(server.send_raw_request("POST /v1/apply HTTP/1.1\r\nContent-Length: 200000\r\n\r\n"),
              testing::StartsWith("HTTP/1.1 413"));
}

}  // namespace
}  // namespace allot::test
