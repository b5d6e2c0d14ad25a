#pragma once

#include "tests/support/api_client.h"
#include "tests/support/process.h"
#include "tests/support/temp_dir.h"

namespace allot::test {

// An Allot server process, and a client of it. It keeps its port and log across restarts. The log
// is printed if the test has failed.
class Server : public ApiClient {
 public:
  // Does not start the program `name`. --listen is added to `initial_flags`.
  Server(std::string name, StringList initial_flags);
  ~Server();

  // Starts the process, and waits until GET `readiness_path` returns 200. Throws on timeout or
  // exit.
  Server& start(const std::string& readiness_path = "/readyz");
  // The two halves of start(), so that several servers can start at once.
  void spawn_process();
  void wait_until_ready(const std::string& readiness_path = "/readyz");
  // Sends `signal`, and returns the result of Process::wait_for_exit().
  int stop(int signal = SIGTERM);

  [[nodiscard]] Process& get_process() { return process_.value(); }
  [[nodiscard]] std::string get_url() const;
  [[nodiscard]] std::string read_log() const { return read_file(log_directory_.get_path("log")); }
  // Waits until the log contains `text`.
  [[nodiscard]] bool wait_for_log(const std::string& text) const;

  // Changes apply at the next start.
  StringList flags;
  StringList environment;

 private:
  std::string program_name_;
  TempDir log_directory_;
  std::optional<Process> process_;
};

}  // namespace allot::test
