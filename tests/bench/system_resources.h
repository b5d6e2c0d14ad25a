#pragma once

#include <sys/types.h>

#include <chrono>

// Process resource usage and CPU affinity.
namespace allot::bench {

// Moves this thread to the load's core. Threads and processes that it starts inherit that.
void pin_to_load_core();

// Pins this thread, and the threads and processes that it starts, to the server core for its
// lifetime.
class ScopedServerAffinity {
 public:
  ScopedServerAffinity();
  ScopedServerAffinity(const ScopedServerAffinity&) = delete;
  ScopedServerAffinity& operator=(const ScopedServerAffinity&) = delete;
  ~ScopedServerAffinity() { pin_to_load_core(); }
};

// Returns the user and system time of all threads of `process`.
double read_cpu_seconds(pid_t process);
double read_resident_bytes(pid_t process);

class Stopwatch {
 public:
  [[nodiscard]] double get_seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - started_at_).count();
  }

 private:
  std::chrono::steady_clock::time_point started_at_ = std::chrono::steady_clock::now();
};

}  // namespace allot::bench
