#include "tests/support/server.h"

#include <gtest/gtest.h>

#include <format>

namespace allot::test {

Server::Server(std::string name, StringList initial_flags)
    : ApiClient{.port = allocate_port()},
      flags(std::move(initial_flags)),
      program_name_(std::move(name)) {}

Server::~Server() {
  // A test can pass although a sanitizer has halted one of its servers, so the log is checked.
  for (const char* report : {"Sanitizer", "runtime error:"}) {
    if (read_log().contains(report)) ADD_FAILURE() << program_name_ << " logged " << report;
  }
  if (testing::Test::HasFailure() || std::uncaught_exceptions() > 0) {
    std::cerr << "--- " << program_name_ << " on port " << port << ":\n" << read_log();
  }
}

Server& Server::start(const std::string& readiness_path) {
  spawn_process();
  wait_until_ready(readiness_path);
  return *this;
}

void Server::spawn_process() {
  StringList command{get_program_path(program_name_), "--listen",
                     std::format("127.0.0.1:{}", port)};
  command.insert(command.end(), flags.begin(), flags.end());
  process_.emplace(command, log_directory_.get_path("log"), environment);
}

void Server::wait_until_ready(const std::string& readiness_path) {
  Process& child = get_process();
  if (!wait_until([&] { return !child.is_running() || get(readiness_path).status == 200; }) ||
      !child.is_running()) {
    throw std::runtime_error(
        std::format("{} did not answer {}:\n{}", program_name_, readiness_path, read_log()));
  }
}

int Server::stop(int signal) {
  get_process().send_signal(signal);
  return get_process().wait_for_exit();
}

std::string Server::get_url() const {
  return std::format("{}://127.0.0.1:{}", ca_file.empty() ? "http" : "https", port);
}

bool Server::wait_for_log(const std::string& text) const {
  return wait_until([&] { return read_log().contains(text); });
}

}  // namespace allot::test
