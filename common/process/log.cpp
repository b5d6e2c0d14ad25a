#include "common/process/log.h"

#include <absl/strings/escaping.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <format>
#include <stdexcept>

namespace allot {
namespace {

// Never destroyed, because a program's static Limiter may log while it exits.
const std::shared_ptr<spdlog::logger>& get_shared_logger() {
  static const auto* const instance = [] {
    auto sink = std::make_shared<spdlog::sinks::stderr_sink_mt>();
    auto logger = std::make_shared<spdlog::logger>("allot", std::move(sink));
    logger->set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %l %v", spdlog::pattern_time_type::utc);
    return new auto(std::move(logger));
  }();
  return *instance;
}

}  // namespace

spdlog::logger& get_logger() { return *get_shared_logger(); }

void log_to_stderr() { spdlog::set_default_logger(get_shared_logger()); }

void set_log_level(std::string_view level) {
  const auto parsed = spdlog::level::from_str(std::string(level));
  // spdlog reads every unknown name as "off".
  if (parsed == spdlog::level::off && level != "off") {
    throw std::invalid_argument(quote_untrusted(level) + " is not debug, info, warn, error or off");
  }
  spdlog::set_level(parsed);
}

std::string quote_untrusted(std::string_view text) {
  constexpr std::size_t kMaxQuotedBytes = 200;
  return std::format("\"{}\"{}", absl::CHexEscape(std::string(text.substr(0, kMaxQuotedBytes))),
                     text.size() > kMaxQuotedBytes ? "..." : "");
}

}  // namespace allot
