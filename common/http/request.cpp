#include "common/http/request.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <charconv>

#include "common/net/input_buffer.h"

namespace allot::http {
namespace {

std::string_view trim_whitespace(std::string_view text) {
  const auto trimmed = absl::StripAsciiWhitespace({text.data(), text.size()});
  return {trimmed.data(), trimmed.size()};
}

// Whether `text` starts with `prefix`, ignoring case, followed by `separator`.
bool starts_with(std::string_view text, std::string_view prefix, char separator) {
  return text.size() > prefix.size() && text[prefix.size()] == separator &&
         equals_ignore_case(text.substr(0, prefix.size()), prefix);
}

bool is_encoded(std::string_view raw) { return raw.contains('%') || raw.contains('+'); }

// Appends to `scratch` if `raw` is encoded. '+' decodes to `plus`.
std::optional<std::string_view> percent_decode(std::string_view raw, char plus,
                                               std::string& scratch) {
  if (!is_encoded(raw)) return raw;
  const std::size_t start = scratch.size();
  for (std::size_t i = 0; i < raw.size(); ++i) {
    if (raw[i] != '%') {
      scratch += raw[i] == '+' ? plus : raw[i];
      continue;
    }
    const std::string_view digits = raw.substr(i + 1, 2);
    std::uint8_t byte = 0;
    const auto parsed = std::from_chars(digits.begin(), digits.end(), byte, 16);
    if (digits.size() != 2 || parsed.ptr != digits.end()) return std::nullopt;
    scratch += static_cast<char>(byte);
    i += 2;
  }
  return std::string_view(scratch).substr(start);
}

}  // namespace

bool equals_ignore_case(std::string_view a, std::string_view b) {
  return absl::EqualsIgnoreCase({a.data(), a.size()}, {b.data(), b.size()});
}

HeaderValue Request::get_header(std::string_view name) const {
  HeaderValue found;
  for_each_header(name, [&](std::string_view value) { found = {value, found.count + 1}; });
  return found;
}

void Request::for_each_header(std::string_view name,
                              std::function_ref<void(std::string_view)> visit) const {
  for (std::string_view remaining = header_lines; remaining.size() > name.size();) {
    const std::size_t end = remaining.find('\n');
    if (end == std::string_view::npos) return;
    const std::string_view line = remaining.substr(0, end);
    if (starts_with(line, name, ':')) visit(trim_whitespace(line.substr(name.size() + 1)));
    remaining.remove_prefix(end + 1);
  }
}

SharedBody Request::share_body() const {
  if (buffer != nullptr) return {buffer->share(), body};
  const auto copy = std::make_shared<const std::string>(body);
  return {copy, *copy};
}

std::string_view Request::get_bearer_token() const {
  const auto [value, count] = get_header("Authorization");
  return count == 1 ? parse_bearer_token(value) : std::string_view();
}

std::string_view parse_bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "Bearer";
  if (!starts_with(authorization, kScheme, ' ')) return {};
  return trim_whitespace(authorization.substr(kScheme.size()));
}

std::optional<std::string_view> decode_path_segment(std::string_view raw, std::string& scratch) {
  scratch.clear();
  return percent_decode(raw, '+', scratch);
}

Query::Query(std::string_view raw, std::string& scratch)
    : remaining_(raw), scratch_(scratch), encoded_(is_encoded(raw)) {
  scratch_.clear();
  if (encoded_) scratch_.reserve(raw.size());
}

std::string_view Query::decode_component(std::string_view raw, bool& malformed) {
  const auto text = percent_decode(raw, ' ', scratch_);
  malformed |= !text;
  return text.value_or(raw);
}

}  // namespace allot::http
