#include "agent/frontend/resp/command_parser.h"

#include <absl/strings/ascii.h>

#include <charconv>
#include <utility>

#include "agent/frontend/shared/field_constraint.h"

namespace allot::agent::resp {
namespace {

using runtime::kMaxRequestBytes;

constexpr std::string_view kTooLargeError = "a command may be at most 128 KiB, in 1024 arguments";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::size_t kMaxDigits = 18;

bool is_space(char byte) { return absl::ascii_isspace(static_cast<unsigned char>(byte)); }

char consume_char(std::string_view& text) {
  const char first = text.front();
  text.remove_prefix(1);
  return first;
}

// `text` follows a backslash between double quotes, and is not empty.
char consume_escape(std::string_view& text) {
  constexpr std::string_view kLetters = "nrtba";
  constexpr std::string_view kEscapedBytes = "\n\r\t\b\a";
  const char letter = consume_char(text);
  unsigned char byte = 0;
  if (letter == 'x' && text.size() >= 2 &&
      std::from_chars(text.begin(), text.begin() + 2, byte, 16).ptr == text.begin() + 2) {
    text.remove_prefix(2);
    return static_cast<char>(byte);
  }
  const std::size_t found = kLetters.find(letter);
  return found == std::string_view::npos ? letter : kEscapedBytes[found];
}

// Consumes `text` through the closing `quote`. Returns false if there is none.
bool consume_quoted(char quote, std::string_view& text, std::string& argument) {
  while (!text.empty()) {
    const char byte = consume_char(text);
    if (byte == quote) return true;
    const bool escape = byte == '\\' && !text.empty() && (quote == '"' || text.front() == quote);
    argument += escape ? consume_escape(text) : byte;
  }
  return false;
}

}  // namespace

CommandParser::Status CommandParser::parse(std::string_view bytes) {
  if (parsed_bytes_ == 0) argument_count_ = 0;
  const std::string_view bounded_bytes = bytes.substr(0, kMaxRequestBytes);
  if (bytes.starts_with('*') ? read_array(bounded_bytes) : read_inline_command(bounded_bytes)) {
    command_size_ = std::exchange(parsed_bytes_, 0);
    return Status::kComplete;
  }
  if (error_.empty() && bounded_bytes.size() == kMaxRequestBytes) set_error(kTooLargeError);
  return error_.empty() ? Status::kNeedMore : Status::kFailed;
}

bool CommandParser::read_array(std::string_view bytes) {
  if (parsed_bytes_ == 0) {
    if (!read_length(bytes, parsed_bytes_, expected_count_)) return false;
    if (expected_count_ > kMaxArguments) return set_error(kTooLargeError);
  }
  while (argument_count_ < expected_count_) {
    if (!read_bulk_string(bytes)) return false;
  }
  bind_arguments(bytes);
  return true;
}

bool CommandParser::read_bulk_string(std::string_view bytes) {
  if (parsed_bytes_ == bytes.size()) return false;
  if (bytes[parsed_bytes_] != '$') return set_error("expected '$'");
  std::size_t start = parsed_bytes_;
  std::size_t length = 0;
  if (!read_length(bytes, start, length)) return false;
  const std::size_t end = start + length;
  if (end + 2 > kMaxRequestBytes) return set_error(kTooLargeError);
  if (end + 2 > bytes.size()) return false;
  if (bytes[end] != '\r' || bytes[end + 1] != '\n')
    return set_error("expected CRLF after a string");
  add_argument({start, length});
  parsed_bytes_ = end + 2;
  return true;
}

// Parses a header such as "$12\r\n", and advances `offset` only if it is complete.
bool CommandParser::read_length(std::string_view bytes, std::size_t& offset, std::size_t& length) {
  const std::string_view digits = bytes.substr(offset + 1, kMaxDigits);
  const std::size_t count =
      std::from_chars(digits.begin(), digits.end(), length).ptr - digits.data();
  const std::string_view terminator = bytes.substr(offset + 1 + count, 2);
  if (count > 0 && terminator.size() == 2 && terminator[0] == '\r' && terminator[1] == '\n') {
    offset += count + 3;
    return true;
  }
  if (!terminator.empty() && (count == 0 || terminator != "\r")) set_error("invalid length");
  return false;
}

bool CommandParser::read_inline_command(std::string_view bytes) {
  const std::size_t end = bytes.find('\n', parsed_bytes_);
  parsed_bytes_ = end == std::string_view::npos ? bytes.size() : end + 1;
  if (end == std::string_view::npos) return false;
  std::string_view line = bytes.substr(0, end);
  if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  unquoted_.clear();
  while (!line.empty()) {
    if (is_space(line.front())) {
      line.remove_prefix(1);
    } else if (!read_inline_argument(line)) {
      return false;
    }
  }
  bind_arguments(unquoted_);
  return true;
}

bool CommandParser::read_inline_argument(std::string_view& line) {
  if (argument_count_ == kMaxArguments) return set_error(kTooLargeError);
  const std::size_t start = unquoted_.size();
  if (line.front() == '"' || line.front() == '\'') {
    const char quote = consume_char(line);
    if (!consume_quoted(quote, line, unquoted_) || (!line.empty() && !is_space(line.front()))) {
      return set_error("unbalanced quotes");
    }
  }
  while (!line.empty() && !is_space(line.front())) unquoted_ += consume_char(line);
  add_argument({start, unquoted_.size() - start});
  return true;
}

void CommandParser::add_argument(ByteRange range) {
  if (argument_count_ < kMaxStoredArguments) ranges_[argument_count_] = range;
  ++argument_count_;
}

bool CommandParser::set_error(std::string_view error_message) {
  error_ = error_message;
  return false;
}

void CommandParser::bind_arguments(std::string_view text) {
  for (std::size_t i = 0; i < get_arguments().size(); ++i) {
    arguments_[i] = text.substr(ranges_[i].offset, ranges_[i].size);
  }
}

}  // namespace allot::agent::resp
