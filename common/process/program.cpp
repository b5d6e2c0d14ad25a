#include "common/process/program.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <csignal>

#include "common/process/log.h"

namespace allot {

std::string_view get_release_version() { return ALLOT_VERSION; }

int run_main(std::move_only_function<int()> body) noexcept {
  // A closed pipe or a file at its size limit should fail one write, not terminate the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // The default soft limit, 1024, exists for select(), which Allot does not call.
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
  try {
    log_to_stderr();
    return body();
  } catch (const std::exception& error) {
    // A startup error is logged even with --log-level off.
    spdlog::set_level(spdlog::level::err);
    spdlog::error("{}", error.what());
    return 1;
  }
}

}  // namespace allot
