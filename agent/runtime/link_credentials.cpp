#include "agent/runtime/link_credentials.h"

#include <algorithm>

#include "common/process/log.h"
#include "common/wire/codec.h"

namespace allot::agent::link {
namespace {

std::shared_ptr<net::TlsContext> make_tls_context(const Options& options) {
  if (std::ranges::any_of(options.coordinator_urls, &net::Url::tls)) {
    return net::TlsContext::make_client(options.ca_file);
  }
  if (options.ca_file.empty()) return nullptr;
  throw std::invalid_argument("--ca-file is for https, but no --coordinator URL uses that");
}

void try_reload_file(auto& file, std::string_view description) {
  try {
    if (file) file->reload();
  } catch (const std::exception& error) {
    get_logger().error("keeping the old {}: {}", description, error.what());
  }
}

}  // namespace

LinkCredentials::LinkCredentials(const Options& options)
    : requires_tls_(std::ranges::all_of(options.coordinator_urls, &net::Url::tls)),
      tls_(make_tls_context(options)) {
  if (!options.token_file.empty()) token_.emplace(options.token_file);
}

net::Url LinkCredentials::parse_advertised_url(std::string_view url) const {
  net::Url parsed = net::Url::parse(url);
  if (requires_tls_ && !parsed.tls) throw std::invalid_argument("--coordinator requires https");
  return parsed;
}

net::WebSocketTarget LinkCredentials::make_target(const net::Url& url) {
  if (url.tls && !tls_) tls_ = net::TlsContext::make_client("");
  return {url, std::string(kLinkPath), token_ ? token_->get_first_token() : "", tls_};
}

void LinkCredentials::reload() {
  try_reload_file(token_, "link token");
  try_reload_file(tls_, "CA certificates");
}

}  // namespace allot::agent::link
