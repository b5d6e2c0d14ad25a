#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/units.h"

namespace allot::net {
class InputBuffer;
}

namespace allot::http {

struct HeaderValue {
  std::string_view value;  // Of the last matching header; empty if there is none.
  int count = 0;           // The number of matching headers.
};

struct SharedBody {
  std::shared_ptr<const void> owner;
  std::string_view text;
};

// A view of a complete request. It and its strings are valid only while the handler runs.
struct Request {
  std::string_view method;
  std::string_view path;   // Not decoded or validated.
  std::string_view query;  // Not decoded or validated; without the '?'.
  std::string_view header_lines;
  std::string_view body;
  std::string_view peer_ip;            // Empty on a unix socket.
  std::size_t loop_index = 0;          // The index of the listener's loop that received it.
  Time now;                            // The time at which it was read.
  net::InputBuffer* buffer = nullptr;  // The owner of `body`; null for a chunked body.

  // Returns the body with shared ownership, for any thread to read after the handler has returned.
  // Copying a large body would block the loop.
  [[nodiscard]] SharedBody share_body() const;

  // Also true for HEAD, for which the server omits the reply's body.
  [[nodiscard]] bool is_get() const { return method == "GET" || method == "HEAD"; }

  // `name` is case-insensitive. Each call scans the head, so that unread headers cost nothing.
  [[nodiscard]] HeaderValue get_header(std::string_view name) const;
  void for_each_header(std::string_view name,
                       std::function_ref<void(std::string_view value)> visit) const;

  // Empty unless there is exactly one Authorization header, of the Bearer scheme.
  [[nodiscard]] std::string_view get_bearer_token() const;
};

bool equals_ignore_case(std::string_view a, std::string_view b);

// Returns the token in an Authorization header's value; empty for any other scheme.
std::string_view parse_bearer_token(std::string_view authorization);

// Decoding changes only percent escapes, and '+' in a query. Results are views of the input, or of
// `scratch` if it was encoded. Reusing `scratch` between requests avoids allocation.

// Returns nullopt for a malformed escape. Split the path at '/' first.
std::optional<std::string_view> decode_path_segment(std::string_view raw, std::string& scratch);

struct Parameter {
  std::string_view name;
  std::string_view value;  // Empty if there is no '='.
  bool malformed = false;  // The name or value has an invalid escape, and is left undecoded.
};

// Splits a query at '&', skipping empty segments. read_next() does not invalidate earlier results.
class Query {
 public:
  Query(std::string_view raw, std::string& scratch);

  std::optional<Parameter> read_next() {
    while (remaining_.starts_with('&')) remaining_.remove_prefix(1);
    if (remaining_.empty()) return std::nullopt;
    std::string_view value = consume_until(remaining_, '&');
    std::string_view name = consume_until(value, '=');
    bool malformed = false;
    if (encoded_) {
      name = decode_component(name, malformed);
      value = decode_component(value, malformed);
    }
    return Parameter{name, value, malformed};
  }

 private:
  // Returns the prefix of `text` before `separator`, and removes both from `text`.
  static std::string_view consume_until(std::string_view& text, char separator) {
    const std::string_view prefix = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(prefix.size() + 1, text.size()));
    return prefix;
  }
  std::string_view decode_component(std::string_view raw, bool& malformed);

  std::string_view remaining_;
  std::string& scratch_;
  bool encoded_;
};

}  // namespace allot::http
