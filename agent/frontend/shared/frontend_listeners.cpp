#include "agent/frontend/shared/frontend_listeners.h"

#include <spdlog/spdlog.h>

#include <format>

#include "common/process/clock.h"

namespace allot::agent::runtime {

FrontendListeners::FrontendListeners(Runtime& runtime, const ClientAuth& auth)
    : runtime_(runtime), auth_disabled_(auth.auth_disabled) {
  if (auth.token_file.empty()) return;
  if (auth_disabled_)
    throw std::invalid_argument("give --client-token-file or --no-client-auth, not both");
  tokens_.emplace(auth.token_file);
}

void FrontendListeners::listen(const net::Address& address, std::string_view frontend_name,
                               net::ProtocolFactory protocol) {
  if (!address.is_loopback() && trusts_loopback()) {
    throw std::invalid_argument(
        std::format("{} is beyond loopback, where anyone could spend the budgets; give "
                    "--client-token-file, or --no-client-auth to allow that",
                    address.to_string()));
  }
  listen_without_auth(address, frontend_name, std::move(protocol));
}

void FrontendListeners::listen_without_auth(const net::Address& address,
                                            std::string_view frontend_name,
                                            net::ProtocolFactory protocol) {
  listeners_.emplace_back(runtime_.get_loop_group().get_loops(), address, std::move(protocol));
  spdlog::info("serving {} on {}", frontend_name, listeners_.back().get_address().to_string());
}

void FrontendListeners::reload_credentials() {
  runtime_.reload_credentials();
  try {
    if (tokens_) tokens_->reload();
    ++token_version_;
  } catch (const std::exception& error) {
    spdlog::error("keeping the old client tokens: {}", error.what());
  }
  spdlog::info("finished reloading");
}

void FrontendListeners::stop() {
  if (std::exchange(stopping_, true)) return;
  spdlog::info("stopping");
  runtime_.stop_waiting();
  if (listeners_.empty()) runtime_.begin_shutdown();
  for (net::Listener& listener : listeners_) {
    listener.drain(now() + kClientDrainTimeout, [this] {
      if (++drained_count_ == listeners_.size()) runtime_.begin_shutdown();
    });
  }
}

void FrontendListeners::close() {
  for (net::Listener& listener : listeners_) listener.close_after_stop();
  listeners_.clear();
}

}  // namespace allot::agent::runtime
