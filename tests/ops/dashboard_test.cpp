#include <gmock/gmock.h>

#include <format>

#include "tests/e2e/coordinator_fixture.h"
#include "tests/ops/browser.h"
#include "tests/support/load_generator.h"

namespace allot::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

const char* const kPositiveRate = "[1-9][0-9.]*K?/s";

class DashboardTest : public testing::Test {
 protected:
  void TearDown() override { EXPECT_THAT(browser_.get_console_errors(), IsEmpty()); }

  void open_page(const std::string& page = "") {
    browser_.open_url(fleet_.coordinator.get_url() + "/#/" + page);
  }
  ApiReply get_budget(const std::string& path) {
    return fleet_.coordinator.get("/v1/budgets/" + path);
  }
  void look_up_key(const std::string& key) {
    ASSERT_TRUE(browser_.wait_for_text("#key-status", "."));
    browser_.fill_input("#key", key + kEnter);
  }
  void open_editor() {
    browser_.click_button("Edit");
    ASSERT_TRUE(browser_.wait_for_text("#editor", "Edit"));
  }

  StandaloneDeployment fleet_{0};
  Browser browser_;
};

TEST_F(DashboardTest, ShowsTrafficLeasesAndLostAgent) {
  fleet_.put_budget("api", {{"limit", 200}});
  const LoadGenerator east(fleet_.add_agent({"--name", "east"}), "budget=api");
  LoadGenerator west(fleet_.add_agent({"--name", "<b>west"}), "budget=api");
  open_page();
  EXPECT_TRUE(
      browser_.wait_for_text("#budgets", std::format("api 200 per 1s {0} {0}", kPositiveRate)));
  browser_.save_screenshot("overview");

  browser_.click_element("#budgets a");
  EXPECT_TRUE(
      browser_.wait_for_text("#leases", std::format("<b>west {0}.*east {0}", kPositiveRate)));
  EXPECT_TRUE(
      browser_.wait_for_expression(R"(((lines) => lines[0] > 0 && lines[1] > 0 && lines[2] === 200)(
      Object.values(Chart.instances)[0].data.datasets.map((line) => line.data.at(-1).y)))"));
  browser_.save_screenshot("budget");

  west.stop();
  fleet_.agents[1].stop(SIGKILL);
  browser_.click_element("#to-agents");
  EXPECT_TRUE(browser_.wait_for_text("#agents", "<b>west lost.*east connected"));
  EXPECT_TRUE(browser_.wait_for_text("#coordinators",
                                     fleet_.coordinator.get_url() + ".*serves this page 64"));
  EXPECT_EQ(browser_.run_script("return Object.keys(Chart.instances).length"), 0);
  browser_.save_screenshot("agents");

  fleet_.coordinator.stop();
  EXPECT_TRUE(browser_.wait_for_text("#error-banner", "does not answer"));
  fleet_.coordinator.start();
  EXPECT_TRUE(browser_.wait_for_text("#error-banner", "^$"));
}

TEST_F(DashboardTest, ShowsDenyReasonAndEscapesKeys) {
  fleet_.put_budget("users", {{"limit", 2}, {"per", "hour"}, {"per_key", true}});
  fleet_.put_budget("users/overrides/banned", {{"limit", 0}});
  fleet_.put_budget("users/overrides/vip", {{"unlimited", true}});
  fleet_.add_agent();
  ASSERT_EQ(fleet_.count_allowed_checks(9, "budget=users&key=%3Cimg%20src%3Dx%3E%26a%2F%25%23%2B"),
            2);
  ASSERT_EQ(fleet_.count_allowed_checks(1, "budget=users&key=%FFraw"), 1);
  open_page("budgets/users");
  EXPECT_TRUE(browser_.wait_for_text("#top-usage", "<img src=x>&a/%#\\+ 2 of 2 %FFraw 1 of 2"));
  EXPECT_TRUE(browser_.wait_for_text("#top-denied", "<img src=x>&a/%#\\+ [1-7]"));

  browser_.click_element("#top-usage tr:nth-child(2) a");
  EXPECT_TRUE(browser_.wait_for_text("#key-status", "Allowed now %FFraw: It has used 1 of the 2"));
  look_up_key("banned");
  EXPECT_TRUE(browser_.wait_for_text("#key-status", "Refused always.*blocked by its override"));
  look_up_key("vip");
  EXPECT_TRUE(browser_.wait_for_text("#key-status", "Allowed vip: It is unlimited"));
  look_up_key("<img src=x>&a/%#+");
  EXPECT_TRUE(browser_.wait_for_text("#key-status",
                                     "Refused for [23][0-9.]+ min, until .*used 2 of the 2"));
  EXPECT_EQ(browser_.run_script("return document.querySelectorAll('main img').length"), 0);
  browser_.save_screenshot("key");

  browser_.click_button("Refill");
  browser_.close_confirm_dialog(true);
  EXPECT_TRUE(browser_.wait_for_text("#key-status", "Allowed now.*used 0"));
  EXPECT_EQ(get_budget("users/usage?key=%FFraw").parse_json()["used"], 1);
}

TEST_F(DashboardTest, ThrottledKeyIsNotShownAsAllowed) {
  fleet_.put_budget("users", {{"limit", 20}, {"burst", 200}, {"per_key", true}});
  const LoadGenerator load(fleet_.add_agent(), "budget=users&key=scraper");
  open_page("budgets/users/keys/scraper");
  EXPECT_TRUE(browser_.wait_for_text("#key-status", "Refused in part.*asks for .*, and gets"));
}

TEST_F(DashboardTest, BudgetCanBeCreatedByKeyboard) {
  open_page();
  ASSERT_TRUE(browser_.wait_for_text("#budgets", "no budgets yet"));
  browser_.press_keys({kTab, kTab, kTab, kTab, kTab, kEnter});
  ASSERT_TRUE(browser_.wait_for_text("#editor", "New budget"));
  browser_.press_keys({"a", ":", "b", kTab, "5", kTab, "x", kEnter});
  EXPECT_TRUE(browser_.wait_for_text("#editor-problem", "per.*period"));
  browser_.save_screenshot("editor");
  browser_.press_keys({kBackspace, "h", kEnter});
  EXPECT_TRUE(browser_.wait_for_text("main", "a:b 5 per h"));
  EXPECT_EQ(get_budget("a:b").parse_json()["limit"], 5);

  // A poll must not take the focus from a link in a table that it redraws.
  open_page();
  ASSERT_TRUE(browser_.wait_for_text("#budgets", "a:b"));
  browser_.press_keys({kTab, kTab, kTab});
  fleet_.put_budget("a:b", {{"limit", 6}});
  ASSERT_TRUE(browser_.wait_for_text("#budgets", "6 per 1s"));
  browser_.press_keys({kEnter});
  EXPECT_TRUE(browser_.wait_for_text("h1", "a:b"));
}

TEST_F(DashboardTest, EditPreservesOtherFieldsAndDetectsConflicts) {
  fleet_.put_budget("api",
                    Json::parse(R"({"limit": 5, "burst": 1e15, "per": "2.5s", "per_key": true,
      "on_outage": "deny", "max_keys": 7, "key_from": "header:X-User", "shadow": true,
      "tiers": {"pro": {"limit": 50}}, "envoy": {"domain": "e", "descriptor": [{"key": "u"}]}})"));
  Json expected = get_budget("api").parse_json();
  expected["limit"] = 9;
  open_page("budgets/api");
  open_editor();
  browser_.fill_input("[name=limit]", std::string("9") + kEnter);
  EXPECT_TRUE(browser_.wait_for_text("main", "9 per 2.5s"));
  EXPECT_EQ(get_budget("api").parse_json(), expected);

  open_editor();
  browser_.click_element("#editor summary");
  browser_.click_element("#charge-denied");
  browser_.click_button("Save");
  expected["envoy"]["charge_denied"] = false;
  EXPECT_TRUE(wait_until([&] { return get_budget("api").parse_json() == expected; }));
  ASSERT_TRUE(browser_.wait_for_expression("!document.querySelector('#editor').open"));

  open_editor();
  EXPECT_EQ(browser_.run_script("return document.querySelector('#charge-denied').checked"), false);
  fleet_.put_budget("api", {{"limit", 1}, {"per_key", true}});
  browser_.click_button("Save");
  EXPECT_TRUE(browser_.wait_for_text("#editor-problem", "Someone else has changed"));
  browser_.press_keys({kEscape});

  open_editor();
  browser_.click_element("[name=kind] :last-child");
  browser_.click_button("Save");
  browser_.close_confirm_dialog(true);
  EXPECT_TRUE(browser_.wait_for_text("main", "1 at once"));

  browser_.click_button("Delete");
  browser_.close_confirm_dialog(false);
  EXPECT_EQ(get_budget("api").status, 200);
  browser_.click_button("Delete");
  browser_.close_confirm_dialog(true);
  EXPECT_TRUE(browser_.wait_for_text("#budgets", "no budgets yet"));
}

TEST_F(DashboardTest, PromptsForTokenAndReportsMissingPermission) {
  fleet_.put_budget("api", {{"limit", 1}});
  fleet_.coordinator.stop();
  fleet_.coordinator.environment = {
      "ALLOT_ADMIN_TOKEN_FILE=" + fleet_.directory.write_file("admin", "admin-0123456789abcdef"),
      "ALLOT_READ_TOKEN_FILE=" + fleet_.directory.write_file("read", "read-0123456789abcdef")};
  fleet_.coordinator.start();
  open_page("budgets/api");
  ASSERT_TRUE(browser_.wait_for_text("#token-dialog", "Enter a token"));
  browser_.fill_input("#token", std::string("wrong") + kEnter);
  ASSERT_TRUE(browser_.wait_for_text("#token-problem", "rejected"));
  browser_.fill_input("#token", std::string("read-0123456789abcdef") + kEnter);
  ASSERT_TRUE(browser_.wait_for_text("main", "1 per 1s"));
  open_editor();
  browser_.click_button("Save");
  EXPECT_TRUE(browser_.wait_for_text("#editor-problem", "needs an admin token"));
  browser_.click_button("Cancel");

  browser_.click_button("Token");
  browser_.fill_input("#token", std::string("admin-0123456789abcdef") + kEnter);
  open_editor();
  browser_.fill_input("[name=limit]", std::string("2") + kEnter);
  EXPECT_TRUE(browser_.wait_for_text("main", "2 per 1s"));
}

TEST_F(DashboardTest, LayoutFitsNarrowScreenInBothColorSchemes) {
  const std::string name(128, 'n');
  fleet_.put_budget(name, {{"limit", 1}, {"per", "day"}, {"per_key", true}});
  fleet_.add_agent();
  ASSERT_EQ(
      fleet_.count_allowed_checks(3, std::format("budget={}&key={}", name, std::string(512, 'k'))),
      1);
  const auto background = "return getComputedStyle(document.body).backgroundColor";
  open_page();
  const Json light = browser_.run_script(background);
  browser_.emulate_display(360, 1400, "dark");
  EXPECT_NE(browser_.run_script(background), light);
  for (const auto& [page, text] :
       Headers{{"", "nnn"}, {"agents", "1 connected"}, {"budgets/" + name, "kkk"}}) {
    open_page(page);
    ASSERT_TRUE(browser_.wait_for_text("main", text));
    EXPECT_TRUE(browser_.wait_for_expression("document.documentElement.scrollWidth <= innerWidth"))
        << page;
    browser_.save_screenshot("narrow-" + page.substr(0, 6));
  }
}

TEST_F(DashboardTest, BudgetListIsPagedAndFiltered) {
  for (int n = 100; n <= 200; ++n) fleet_.put_budget(std::format("b{}", n), {{"limit", 1}});
  open_page();
  ASSERT_TRUE(browser_.wait_for_text("#budgets tbody tr:last-child", "b199"));
  browser_.click_button("Next page");
  EXPECT_TRUE(browser_.wait_for_text("#budgets tbody", "^ ?b200[^b]*$"));
  browser_.fill_input("[type=search]", "b15");
  EXPECT_TRUE(browser_.wait_for_text("#budgets tbody", "^ ?b150.*b159[^b]*$"));
  open_page("budgets/b1");
  EXPECT_TRUE(browser_.wait_for_text("#error-banner", "no such budget"));
}

using DashboardApiTest = CoordinatorTest;

TEST_F(DashboardApiTest, StaticFilesNeedNoTokenButDataDoes) {
  add_flags({"--admin-token-file", directory_.write_file("admin", "admin-0123456789abcdef")});
  server_.start();
  EXPECT_THAT(server_.get("/").get_header("content-security-policy"),
              HasSubstr("default-src 'none'"));
  EXPECT_THAT(server_.get("/dashboard/main.js").get_header("content-type"),
              HasSubstr("javascript"));
  EXPECT_THAT(server_.get("/dashboard/other.js"), is_problem(404, "no file"));
  EXPECT_THAT(server_.get("/v1/overview"), is_problem(401, "token"));
}

TEST(Overview, CountsChecksOfAllAgents) {
  const StandaloneDeployment fleet(2);
  fleet.put_budget("api", {{"limit", 10}, {"per", "day"}});
  ASSERT_EQ(fleet.count_allowed_checks(8, "budget=api&cost=2"), 5);
  const Json counts = {
      {"allowed", 5}, {"refused", 3}, {"allowed_tokens", 10}, {"refused_tokens", 6}};
  EXPECT_TRUE(wait_until([&] {
    return fleet.coordinator.get("/v1/overview").parse_json()["budgets"][0]["counts"] == counts;
  }));
  const Json usage = fleet.coordinator.get("/v1/budgets/api/usage").parse_json();
  EXPECT_EQ(usage["counts"], counts);
  EXPECT_NEAR(usage["retry_after_ms"].get<double>(), 8'640'000, 100'000);
}

}  // namespace
}  // namespace allot::test
