#include "tests/bench/system_resources.h"

#include <sched.h>
#include <unistd.h>

#include <ctime>
#include <format>
#include <fstream>
#include <system_error>
#include <vector>

namespace allot::bench {
namespace {

std::vector<int> list_permitted_cores() {
  cpu_set_t set{};
  sched_getaffinity(0, sizeof set, &set);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  if (cores.size() < 2) throw std::runtime_error("the benchmark needs two cores");
  return cores;
}

void pin_to_core(std::size_t core_index) {
  static const std::vector<int> cores = list_permitted_cores();
  cpu_set_t set{};
  CPU_SET(cores[core_index], &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot pin to a core");
  }
}

}  // namespace

void pin_to_load_core() { pin_to_core(1); }

ScopedServerAffinity::ScopedServerAffinity() { pin_to_core(0); }

double read_cpu_seconds(pid_t process) {
  clockid_t clock{};
  timespec used{};
  if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &used) != 0) {
    throw std::runtime_error(std::format("process {} has exited", process));
  }
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
}

double read_resident_bytes(pid_t process) {
  double pages = 0;
  double resident = 0;
  std::ifstream(std::format("/proc/{}/statm", process)) >> pages >> resident;
  return resident * getpagesize();
}

}  // namespace allot::bench
