#include "tests/support/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <system_error>
#include <thread>

#include "tests/support/temp_dir.h"

namespace allot::test {
namespace {

std::vector<char*> to_c_string_array(StringList& arguments) {
  std::vector<char*> result;
  for (std::string& word : arguments) result.push_back(word.data());
  result.push_back(nullptr);
  return result;
}

void inherit_environment(StringList& environment) {
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("ALLOT_")) environment.emplace_back(*variable);
  }
}

// Runs between fork and exec, so it must not allocate.
[[noreturn]] void exec_child(char** argv, char** envp, const char* log_file) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const int log = open(log_file, O_WRONLY | O_CREAT | O_APPEND, S_IRUSR | S_IWUSR);
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  closefrom(STDERR_FILENO + 1);
  execvpe(argv[0], argv, envp);
  _exit(127);
}

}  // namespace

bool wait_until(const std::function<bool()>& condition, std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (std::chrono::steady_clock::now() < deadline) {
    try {
      if (condition()) return true;
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): counts as false.
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

std::string read_file(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

std::string get_program_path(const std::string& name) { return ALLOT_PROGRAMS "/" + name; }

Process::Process(StringList command, const std::string& log_file, StringList environment) {
  inherit_environment(environment);
  std::vector<char*> argv = to_c_string_array(command);
  std::vector<char*> envp = to_c_string_array(environment);
  pid_ = fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid_ == 0) exec_child(argv.data(), envp.data(), log_file.c_str());
}

Process::~Process() {
  if (exit_status_) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

bool Process::is_running() {
  int status = 0;
  if (!exit_status_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    exit_status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  return !exit_status_;
}

void Process::send_signal(int signal) {
  if (!is_running()) return;
  kill(pid_, signal);
  // SIGSTOP is asynchronous: the child's threads run until one of them dequeues it.
  siginfo_t stopped{};
  if (signal == SIGSTOP) waitid(P_PID, pid_, &stopped, WSTOPPED | WEXITED | WNOWAIT);
}

int Process::wait_for_exit() {
  if (!wait_until([this] { return !is_running(); }))
    throw std::runtime_error("the process did not exit within kTestTimeout");
  return exit_status_.value_or(0);
}

CommandResult run_command(StringList command, StringList environment) {
  const TempDir scratch;
  const std::string log = scratch.get_path("output");
  const int status = Process(std::move(command), log, std::move(environment)).wait_for_exit();
  return {status, read_file(log)};
}

CommandResult run_allotctl(const std::string& coordinator_urls, StringList arguments) {
  arguments.insert(arguments.begin(),
                   {get_program_path("allotctl"), "--coordinator", coordinator_urls});
  return run_command(std::move(arguments));
}

}  // namespace allot::test
