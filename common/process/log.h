#pragma once

#include <spdlog/logger.h>

#include <string>
#include <string_view>

namespace allot {

// Writes to stderr. Library code logs here, because spdlog's default logger belongs to the host
// program. In Allot's programs the two are the same. Thread-safe.
spdlog::logger& get_logger();

// Makes get_logger() spdlog's default logger. Call it before starting threads, as run_main does.
void log_to_stderr();

// Throws std::invalid_argument unless `level` is debug, info, warn, error or off.
void set_log_level(std::string_view level);

// Quotes, escapes and truncates `text`, so that it cannot forge or flood a log line.
std::string quote_untrusted(std::string_view text);

}  // namespace allot
