#pragma once

#include <string>

#include "common/process/clock.h"
#include "common/process/text_file.h"
#include "coordinator/store/store.h"

namespace allot::coordinator {

// One simultaneous reading of the machine's clocks.
struct BootInfo {
  std::string id;  // The kernel's boot id, unique to each boot.
  Time uptime;
  WallTime wall_time;

  // Throws std::runtime_error if the boot id cannot be read.
  static BootInfo read_current() {
    constexpr std::size_t kMaxIdBytes = 128;
    return {read_text_file("/proc/sys/kernel/random/boot_id", kMaxIdBytes), now(), get_wall_time()};
  }
};

}  // namespace allot::coordinator
