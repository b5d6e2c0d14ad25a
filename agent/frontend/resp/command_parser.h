#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>

namespace allot::agent::resp {

inline constexpr std::size_t kMaxArguments = 1024;
// More than any supported command has. Further arguments are skipped.
inline constexpr std::size_t kMaxStoredArguments = 8;

using CommandArguments = std::span<const std::string_view>;

// An incremental parser of commands: arrays of bulk strings, or inline commands. It reads each byte
// about once, however the input is fragmented, and does not allocate in the steady state.
class CommandParser {
 public:
  enum class Status : std::uint8_t { kComplete, kNeedMore, kFailed };

  // `bytes` starts at the command. After kNeedMore, it must extend the previous `bytes`.
  Status parse(std::string_view bytes);

  // Valid after kComplete. The arguments are views of `bytes` or the parser, and may be empty.
  [[nodiscard]] CommandArguments get_arguments() const {
    return {arguments_.data(), std::min(argument_count_, kMaxStoredArguments)};
  }
  [[nodiscard]] std::size_t get_command_size() const { return command_size_; }
  // Valid after kFailed, from which the parser does not recover.
  [[nodiscard]] std::string_view get_error() const { return error_; }

 private:
  struct ByteRange {
    std::size_t offset = 0;
    std::size_t size = 0;
  };

  bool read_array(std::string_view bytes);
  bool read_bulk_string(std::string_view bytes);
  bool read_length(std::string_view bytes, std::size_t& offset, std::size_t& length);
  bool read_inline_command(std::string_view bytes);
  bool read_inline_argument(std::string_view& line);
  void add_argument(ByteRange range);
  bool set_error(std::string_view error_message);
  void bind_arguments(std::string_view text);

  std::size_t parsed_bytes_ = 0;  // The prefix of this command that is already parsed.
  std::size_t expected_count_ = 0;
  std::size_t argument_count_ = 0;
  std::size_t command_size_ = 0;
  std::array<ByteRange, kMaxStoredArguments> ranges_;
  std::array<std::string_view, kMaxStoredArguments> arguments_;
  std::string unquoted_;
  std::string_view error_;
};

}  // namespace allot::agent::resp
