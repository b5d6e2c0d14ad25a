#include "common/process/text_file.h"

#include <array>
#include <cerrno>
#include <format>
#include <fstream>
#include <stdexcept>
#include <system_error>

namespace allot {

std::string_view strip_byte_order_mark(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

std::string read_text_file(const std::string& path, std::size_t max_bytes) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 4096> block{};
  while (file && text.size() <= max_bytes) {
    file.read(block.data(), block.size());
    text.append(block.data(), file.gcount());
  }
  if (text.size() > max_bytes) {
    throw std::runtime_error(std::format("cannot read {}: larger than {} bytes", path, max_bytes));
  }
  if (!file.eof()) {
    const int error_number = errno;
    throw std::system_error(error_number, std::generic_category(), "cannot read " + path);
  }
  text.erase(0, text.size() - strip_byte_order_mark(text).size());
  return text;
}

}  // namespace allot
