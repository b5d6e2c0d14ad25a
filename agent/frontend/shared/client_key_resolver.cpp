#include "agent/frontend/shared/client_key_resolver.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <arpa/inet.h>
#include <sodium.h>

#include <algorithm>

#include "common/budget/budget.h"

namespace allot::agent::api {
namespace {

using AddressText = std::array<char, INET6_ADDRSTRLEN>;
using Ipv4Bytes = std::array<std::uint8_t, 4>;

constexpr std::string_view kHashedKeyPrefix = " blake2b:";

// Several X-Forwarded-For lines are one list.
void for_each_hop(const http::Request& request, std::function_ref<void(std::string_view)> visit) {
  request.for_each_header("X-Forwarded-For", [&](std::string_view line) {
    for (const auto part : absl::StrSplit(absl::string_view(line.data(), line.size()), ',')) {
      const auto hop = absl::StripAsciiWhitespace(part);
      if (!hop.empty()) visit({hop.data(), hop.size()});
    }
  });
}

// Drops the brackets, port and zone of forms such as 192.0.2.1:80 and [fe80::1%eth0]:80.
std::string_view extract_ip_address(std::string_view address) {
  if (address.starts_with('[')) {
    address = address.substr(1, address.find(']') - 1);
  } else if (std::ranges::count(address, ':') == 1) {
    address = address.substr(0, address.find(':'));
  }
  return address.substr(0, address.find('%'));
}

bool has_prefix(const in6_addr& address, std::initializer_list<std::uint8_t> prefix) {
  return std::equal(prefix.begin(), prefix.end(), std::begin(address.s6_addr));
}

// RFC 8215. The operator chooses a prefix length, and so the offset of the IPv4 address.
bool is_local_nat64(const in6_addr& address) {
  return has_prefix(address, {0, 0x64, 0xff, 0x9b, 0, 1});
}

// Returns the IPv4 address embedded by a transition mechanism with a well-known prefix. ISATAP has
// none: a client could put any IPv4 address in its interface identifier, and so choose its key.
std::optional<Ipv4Bytes> find_embedded_ipv4(const in6_addr& address) {
  const auto read_bytes = [&](std::size_t offset, std::uint8_t xor_mask = 0) {
    Ipv4Bytes bytes{};
    for (std::uint8_t& byte : bytes) byte = address.s6_addr[offset++] ^ xor_mask;
    return bytes;
  };
  if (has_prefix(address, {0x20, 0x02})) return read_bytes(2);               // 6to4
  if (has_prefix(address, {0x20, 0x01, 0, 0})) return read_bytes(12, 0xff);  // Teredo
  const Ipv4Bytes suffix = read_bytes(12);
  const bool is_in_suffix =
      has_prefix(address, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}) ||     // mapped
      has_prefix(address, {0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0, 0}) ||     // SIIT
      has_prefix(address, {0, 0x64, 0xff, 0x9b, 0, 0, 0, 0, 0, 0, 0, 0}) ||  // NAT64
      // IPv4-compatible, which ::1 is not.
      (has_prefix(address, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}) && suffix[0] != 0) ||
      // Every prefix shorter than /96 leaves the last three bytes zero.
      (is_local_nat64(address) && (suffix[1] | suffix[2] | suffix[3]) != 0);
  return is_in_suffix ? std::optional(suffix) : std::nullopt;
}

void write_ipv4(const Ipv4Bytes& bytes, DerivedKey& key) {
  for (int i = 0; i < 4; ++i) key << (i > 0 ? "." : "") << bytes[i];
}

// Groups by /64, which one client often owns, except behind a translator.
void write_ipv6(in6_addr address, DerivedKey& key) {
  if (const auto ipv4 = find_embedded_ipv4(address)) {
    write_ipv4(*ipv4, key);
    return;
  }
  const bool is_grouped = !is_local_nat64(address);
  if (is_grouped) std::fill_n(&address.s6_addr[8], 8, 0);
  AddressText text{};
  key << inet_ntop(AF_INET6, &address, text.data(), text.size()) << (is_grouped ? "/64" : "");
}

}  // namespace

bool write_address_key(std::string_view address, DerivedKey& key) {
  address = extract_ip_address(address);
  AddressText text{};
  if (address.size() >= text.size() || address.contains('\0')) return false;
  std::ranges::copy(address, text.data());
  in6_addr parsed{};
  if (inet_pton(AF_INET, text.data(), &parsed) == 1) {
    key << address;  // Only the canonical form parses.
    return true;
  }
  if (inet_pton(AF_INET6, text.data(), &parsed) != 1) return false;
  write_ipv6(parsed, key);
  return true;
}

bool needs_hashing(std::string_view value) {
  return value.size() > kMaxKeyBytes || value.starts_with(kHashedKeyPrefix);
}

void write_hashed_key(std::string_view value, DerivedKey& key) {
  std::array<unsigned char, 32> digest{};
  crypto_generichash_blake2b(digest.data(), digest.size(),
                             reinterpret_cast<const unsigned char*>(value.data()), value.size(),
                             nullptr, 0);
  std::array<char, (2 * digest.size()) + 1> hex{};
  key << kHashedKeyPrefix << sodium_bin2hex(hex.data(), hex.size(), digest.data(), digest.size());
}

std::string_view ClientKeyResolver::resolve_key(std::string_view header) {
  if (header.empty()) {
    if (address_key_.get_view().empty() &&
        !write_address_key(get_forwarded_address(), address_key_)) {
      address_key_ << kUnidentifiedKey;
    }
    return address_key_.get_view();
  }
  const auto [value, count] = request_.get_header(header);
  if (count != 1 || value.empty()) return kUnidentifiedKey;
  return needs_hashing(value) ? get_hashed_key(value) : value;
}

std::string_view ClientKeyResolver::get_hashed_key(std::string_view value) {
  const auto found = std::ranges::find(hashed_values_, value.data(), &HashedValue::value);
  if (found != hashed_values_.end()) return found->key.get_view();
  HashedValue& added = hashed_values_.emplace_back();
  added.value = value.data();
  write_hashed_key(value, added.key);
  return added.key.get_view();
}

std::string_view ClientKeyResolver::get_forwarded_address() const {
  std::string_view address = request_.peer_ip;
  std::size_t hops = 0;
  for_each_hop(request_, [&](std::string_view hop) {
    ++hops;
    if (trusted_hops_ == 0) address = hop;
  });
  if (trusted_hops_ == 0) return address;
  for_each_hop(request_, [&](std::string_view hop) {
    if (--hops == trusted_hops_) address = hop;
  });
  return address;
}

}  // namespace allot::agent::api
