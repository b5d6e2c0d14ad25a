#include "common/net/address.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <arpa/inet.h>
#include <strings.h>
#include <sys/un.h>

#include <boost/url/parse.hpp>
#include <charconv>
#include <format>
#include <optional>
#include <stdexcept>

#include "common/process/log.h"

namespace allot::net {
namespace {

constexpr std::string_view kUnixPrefix = "unix:";
constexpr std::size_t kMaxPathBytes = sizeof(sockaddr_un::sun_path) - 1;

[[noreturn]] void throw_invalid_address(std::string_view text, std::string_view error_message) {
  throw std::invalid_argument(
      std::format("{} is not an address: {}", quote_untrusted(text), error_message));
}

std::optional<in6_addr> parse_ipv6(const std::string& text) {
  in6_addr ip{};
  if (inet_pton(AF_INET6, text.c_str(), &ip) != 1) return std::nullopt;
  return ip;
}

std::string parse_host(std::string_view text, std::string_view host) {
  if (host.starts_with('[') && host.ends_with(']')) {
    std::string ip(host.substr(1, host.size() - 2));
    if (!parse_ipv6(ip)) throw_invalid_address(text, "the brackets must contain an IPv6 address");
    return ip;
  }
  if (host.empty()) throw_invalid_address(text, "it needs a host, such as 127.0.0.1 or 0.0.0.0");
  if (host.find_first_of(":[]/ ") != std::string_view::npos) {
    throw_invalid_address(text, "expected host:port, [v6]:port or unix:PATH");
  }
  return std::string(host);
}

namespace urls = boost::urls;

[[noreturn]] void throw_invalid_url(std::string_view text, const std::string& error_message) {
  throw std::invalid_argument(quote_untrusted(text) + " is not a server's URL: " + error_message);
}

}  // namespace

Address Address::parse(std::string_view text) {
  if (text.starts_with(kUnixPrefix)) {
    const std::string_view path = text.substr(kUnixPrefix.size());
    if (path.empty() || path.size() > kMaxPathBytes) {
      throw_invalid_address(text,
                            std::format("a socket's path must be 1 to {} bytes", kMaxPathBytes));
    }
    return {.path = std::string(path)};
  }
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos)
    throw_invalid_address(text, "expected host:port, [v6]:port or unix:PATH");
  const std::string_view digits = text.substr(colon + 1);
  std::uint16_t port = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), port);
  if (error != std::errc() || end != digits.end())
    throw_invalid_address(text, "it needs a port, 0 to 65535");
  return {.host = parse_host(text, text.substr(0, colon)), .port = port};
}

bool Address::is_loopback() const {
  if (is_unix() || strcasecmp(host.c_str(), "localhost") == 0) return true;
  auto ip = parse_ipv6(host);
  if (!ip) ip = parse_ipv6("::ffff:" + host);
  if (!ip) return false;
  return IN6_IS_ADDR_LOOPBACK(&*ip) ||
         (IN6_IS_ADDR_V4MAPPED(&*ip) && ip->s6_addr[12] == IN_LOOPBACKNET);
}

std::string Address::to_string() const {
  if (is_unix()) return std::format("{}{}", kUnixPrefix, path);
  if (host.contains(':')) return std::format("[{}]:{}", host, port);
  return std::format("{}:{}", host, port);
}

Url Url::parse(std::string_view text) {
  // First, so that no error repeats a password.
  if (text.contains('@')) {
    throw std::invalid_argument("a URL cannot contain a user or password: use a token file");
  }
  const auto url = urls::parse_uri(text);
  const bool tls = url && url->scheme_id() == urls::scheme::https;
  if (!url || (!tls && url->scheme_id() != urls::scheme::http) || url->encoded_host().empty()) {
    throw_invalid_url(text, "expected http://host:port or https://host:port");
  }
  if (url->encoded_path().size() > 1 || url->has_query() || url->has_fragment()) {
    throw_invalid_url(text, "nothing may follow the port");
  }
  int port = tls ? 443 : 80;
  if (url->has_port() &&
      (!absl::SimpleAtoi(std::string(url->port()), &port) || port < 1 || port > 65535)) {
    throw_invalid_url(text, "its port must be 1 to 65535");
  }
  return {tls, {.host = url->host_address(), .port = static_cast<std::uint16_t>(port)}};
}

std::vector<Url> Url::parse_list(std::string_view comma_separated) {
  std::vector<Url> parsed_urls;
  for (const auto url_text : absl::StrSplit(std::string(comma_separated), ',')) {
    parsed_urls.push_back(parse(std::string(absl::StripAsciiWhitespace(url_text))));
  }
  return parsed_urls;
}

std::string Url::to_string() const { return (tls ? "https://" : "http://") + address.to_string(); }

bool is_loopback_url(std::string_view text) {
  try {
    return Url::parse(text).address.is_loopback();
  } catch (const std::invalid_argument&) {
    return false;
  }
}

}  // namespace allot::net
