#pragma once

#include <gtest/gtest.h>

#include "tests/support/api_client.h"
#include "tests/support/process.h"
#include "tests/support/temp_dir.h"

namespace allot::test {

// WebDriver's codes for keys.
inline constexpr const char* kBackspace = "\uE003";
inline constexpr const char* kTab = "\uE004";
inline constexpr const char* kEnter = "\uE007";
inline constexpr const char* kEscape = "\uE00C";

// Headless Chromium, driven over WebDriver. Methods wait for the element that matches their CSS
// `selector`, and throw if a command fails. Not thread-safe.
class Browser {
 public:
  Browser();
  ~Browser();

  void open_url(const std::string& url);
  void emulate_display(int width, int height, const std::string& color_scheme);
  // Runs `script` as a function body, and returns its result.
  Json run_script(const std::string& script, const Json& arguments = Json::array());

  void click_element(const std::string& selector);
  // Clicks the visible button with this label.
  void click_button(const std::string& label);
  void fill_input(const std::string& selector, const std::string& text);
  // Sends `keys` to the focused element. Each is one character or WebDriver key code.
  void press_keys(const StringList& keys);
  // Accepts or dismisses the open confirm() dialog.
  void close_confirm_dialog(bool accept);

  // Waits for the element's visible text to match an extended regular expression.
  testing::AssertionResult wait_for_text(const std::string& selector, const std::string& pattern);
  // Waits for a JavaScript expression to be true.
  testing::AssertionResult wait_for_expression(const std::string& expression);
  // Returns the script and Content-Security-Policy errors since the last call.
  StringList get_console_errors();
  // Saves NAME.png in the directory that SCREENSHOTS names, if it is set.
  void save_screenshot(const std::string& name);

 private:
  Json send_command(const std::string& method, const std::string& path,
                    const Json& body = Json::object());
  std::string find_element(const std::string& strategy, const std::string& query);

  TempDir directory_;
  int port_ = allocate_port();
  Process driver_;
  std::string session_path_;  // Prefix of command paths.
};

}  // namespace allot::test
