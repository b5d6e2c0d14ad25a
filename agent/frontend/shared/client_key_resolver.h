#pragma once

#include <string_view>

#include "agent/core/check.h"
#include "agent/frontend/shared/fixed_string.h"
#include "common/http/request.h"

// Derives bucket keys for the clients behind a proxy, at the gate and from Envoy's descriptors.
namespace allot::agent::api {

// The key of requests whose key is missing, repeated or not an address. No client's key collides
// with it, because a header value never starts with a space.
inline constexpr std::string_view kUnidentifiedKey = " unidentified";

// A key that is computed from an address or a hash.
using DerivedKey = FixedString<80>;

// Appends the client's key, as 192.0.2.1 or 2001:db8::/64. `address` may have brackets, a port and
// a zone. Returns false, having appended nothing, if it is not an IP address.
bool write_address_key(std::string_view address, DerivedKey& key);

// Returns true if `value` exceeds kMaxKeyBytes, or could collide with a hashed key.
bool needs_hashing(std::string_view value);
// Appends " blake2b:" and the BLAKE2b-256 of `value` in hex, which is the same at every agent.
void write_hashed_key(std::string_view value, DerivedKey& key);

// Resolves the gate's keys for one request. Results are views of this object or the request.
class ClientKeyResolver {
 public:
  ClientKeyResolver(const http::Request& request, std::size_t trusted_hops)
      : request_(request), trusted_hops_(trusted_hops) {}

  // Returns the key for the value of `header`, or for the client's address if `header` is empty.
  // Accepts at most kMaxCheckItems distinct headers.
  std::string_view resolve_key(std::string_view header);

 private:
  struct HashedValue {
    const char* value = nullptr;  // Points into the request.
    DerivedKey key;
  };

  [[nodiscard]] std::string_view get_forwarded_address() const;
  std::string_view get_hashed_key(std::string_view value);

  const http::Request& request_;
  std::size_t trusted_hops_;
  DerivedKey address_key_;
  std::inplace_vector<HashedValue, kMaxCheckItems> hashed_values_;
};

}  // namespace allot::agent::api
