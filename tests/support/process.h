#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace allot::test {

using StringList = std::vector<std::string>;

// Long enough for a loaded machine under a sanitizer.
inline constexpr std::chrono::seconds kTestTimeout(30);

// Polls `condition` until it returns true or `timeout` expires. An exception counts as false.
[[nodiscard]] bool wait_until(const std::function<bool()>& condition,
                              std::chrono::milliseconds timeout = kTestTimeout);

// Returns "" if `path` does not exist.
std::string read_file(const std::string& path);

// Returns the path of the built program `name`.
std::string get_program_path(const std::string& name);

// A child process. It is killed with this object, or when the thread that started it ends.
class Process {
 public:
  // Appends its stdout and stderr to `log_file`. It inherits no ALLOT_* variable; `environment`
  // adds NAME=value.
  Process(StringList command, const std::string& log_file, StringList environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  [[nodiscard]] pid_t get_pid() const { return pid_; }
  [[nodiscard]] bool is_running();
  void send_signal(int signal);
  // Returns the exit code, or the negated number of the fatal signal. Throws after kTestTimeout.
  int wait_for_exit();

 private:
  pid_t pid_ = 0;
  std::optional<int> exit_status_;
};

struct CommandResult {
  int status = 0;
  std::string output;  // stdout and stderr.
};
// Runs `command`, and waits for it to exit.
CommandResult run_command(StringList command, StringList environment = {});

// Runs allotctl with `arguments`. `coordinator_urls` is a comma-separated list.
CommandResult run_allotctl(const std::string& coordinator_urls, StringList arguments);

}  // namespace allot::test
