#include "tests/ops/browser.h"

#include <absl/strings/escaping.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <format>
#include <fstream>

#include "tests/support/raw_client.h"

namespace allot::test {
namespace {

Json make_capabilities(const std::string& profile) {
  // With --remote-debugging-pipe, Chromium exits with its driver, even if the test is killed.
  Json flags = {"--headless",
                "--disable-gpu",
                "--disable-quic",
                "--no-first-run",
                "--disable-background-networking",
                "--disable-component-update",
                "--disable-sync",
                "--disable-dev-shm-usage",
                "--remote-debugging-pipe",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                "--no-proxy-server",
                "--user-data-dir=" + profile};
  if (geteuid() == 0) flags.push_back("--no-sandbox");
  return {{"goog:chromeOptions", {{"args", flags}}},
          {"goog:loggingPrefs", {{"browser", "SEVERE"}}},
          {"timeouts", {{"implicit", 15'000}}}};
}

}  // namespace

Browser::Browser()
    : driver_({"chromedriver", std::format("--port={}", port_)}, directory_.get_path("log"),
              {"TMPDIR=" + directory_.get_path()}) {
  if (!wait_until(
          [&] { return !driver_.is_running() || send_command("GET", "/status")["ready"]; }) ||
      !driver_.is_running()) {
    throw std::runtime_error("chromedriver did not start: " +
                             read_file(directory_.get_path("log")));
  }
  const Json request = {
      {"capabilities", {{"alwaysMatch", make_capabilities(directory_.get_path("profile"))}}}};
  session_path_ =
      "/session/" + send_command("POST", "/session", request)["sessionId"].get<std::string>();
  emulate_display(1200, 900, "light");
}

Browser::~Browser() { EXPECT_NO_THROW(send_command("DELETE", "")); }

Json Browser::send_command(const std::string& method, const std::string& path, const Json& body) {
  RawClient client(net::Address::parse(std::format("127.0.0.1:{}", port_)));
  const HttpResponse reply =
      client.send_request({method, session_path_ + path, method == "POST" ? body.dump() : ""});
  Json value = Json::parse(reply.body)["value"];
  if (reply.status != 200) throw std::runtime_error(path + ": " + value.value("message", ""));
  return value;
}

void Browser::open_url(const std::string& url) { send_command("POST", "/url", {{"url", url}}); }

void Browser::emulate_display(int width, int height, const std::string& color_scheme) {
  const auto set_emulation = [&](const std::string& setting, const Json& params) {
    send_command("POST", "/goog/cdp/execute",
                 {{"cmd", "Emulation.set" + setting}, {"params", params}});
  };
  set_emulation(
      "DeviceMetricsOverride",
      {{"width", width}, {"height", height}, {"deviceScaleFactor", 1}, {"mobile", false}});
  const Json scheme = {{"name", "prefers-color-scheme"}, {"value", color_scheme}};
  set_emulation("EmulatedMedia", {{"features", Json::array({scheme})}});
}

Json Browser::run_script(const std::string& script, const Json& arguments) {
  return send_command("POST", "/execute/sync", {{"script", script}, {"args", arguments}});
}

std::string Browser::find_element(const std::string& strategy, const std::string& query) {
  const Json found = send_command("POST", "/element", {{"using", strategy}, {"value", query}});
  return "/element/" + found.front().get<std::string>();
}

void Browser::click_element(const std::string& selector) {
  send_command("POST", find_element("css selector", selector) + "/click");
}

void Browser::click_button(const std::string& label) {
  const auto path = std::format("//button[.='{}'][not(ancestor::dialog[not(@open)])]", label);
  send_command("POST", find_element("xpath", path) + "/click");
}

void Browser::fill_input(const std::string& selector, const std::string& text) {
  const std::string element = find_element("css selector", selector);
  send_command("POST", element + "/clear");
  send_command("POST", element + "/value", {{"text", text}});
}

void Browser::press_keys(const StringList& keys) {
  Json keyboard = {{"type", "key"}, {"id", "keyboard"}};
  for (const std::string& key : keys) {
    keyboard["actions"].push_back({{"type", "keyDown"}, {"value", key}});
    keyboard["actions"].push_back({{"type", "keyUp"}, {"value", key}});
  }
  send_command("POST", "/actions", {{"actions", Json::array({keyboard})}});
}

void Browser::close_confirm_dialog(bool accept) {
  send_command("POST", accept ? "/alert/accept" : "/alert/dismiss");
}

testing::AssertionResult Browser::wait_for_text(const std::string& selector,
                                                const std::string& pattern) {
  std::string text;
  const bool matched = wait_until([&] {
    text = run_script(
        "const found = document.querySelector(arguments[0]);"
        "return found?.checkVisibility() ? found.innerText.replace(/\\s+/g, ' ') : ''",
        Json::array({selector}));
    return testing::Value(text, testing::ContainsRegex(pattern));
  });
  return testing::AssertionResult(matched) << "actual text: " << text;
}

testing::AssertionResult Browser::wait_for_expression(const std::string& expression) {
  return testing::AssertionResult(
      wait_until([&] { return run_script("return " + expression) == true; }));
}

StringList Browser::get_console_errors() {
  StringList found;
  for (const Json& log_entry : send_command("POST", "/se/log", {{"type", "browser"}})) {
    if (log_entry["source"] != "network") found.push_back(log_entry["message"]);
  }
  return found;
}

void Browser::save_screenshot(const std::string& name) {
  const char* directory = std::getenv("SCREENSHOTS");
  if (directory == nullptr) return;
  std::string png;
  ASSERT_TRUE(absl::Base64Unescape(send_command("GET", "/screenshot").get<std::string>(), &png));
  std::ofstream(std::format("{}/{}.png", directory, name), std::ios::binary) << png;
}

}  // namespace allot::test
