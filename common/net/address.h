#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace allot::net {

// A TCP host and port, or else the path of a unix socket.
struct Address {
  std::string host;  // A name or an IP address, without brackets.
  std::uint16_t port = 0;
  std::string path;

  // Parses host:port, [v6]:port or unix:PATH. Throws std::invalid_argument for other `text`.
  static Address parse(std::string_view text);

  [[nodiscard]] bool is_unix() const { return !path.empty(); }
  // True for a unix socket, "localhost" and loopback IP addresses. Does no DNS lookup.
  [[nodiscard]] bool is_loopback() const;
  // Returns the format that parse() accepts.
  [[nodiscard]] std::string to_string() const;

  friend bool operator==(const Address&, const Address&) = default;
};

// A server's URL: http[s]://host[:port], with no path.
struct Url {
  bool tls = false;
  Address address;

  // Both throw std::invalid_argument for invalid text.
  static Url parse(std::string_view text);
  static std::vector<Url> parse_list(std::string_view comma_separated);

  [[nodiscard]] std::string to_string() const;

  friend bool operator==(const Url&, const Url&) = default;
};

// Returns false if `text` is not a valid Url.
bool is_loopback_url(std::string_view text);

}  // namespace allot::net
