#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace allot {

std::string_view strip_byte_order_mark(std::string_view text);

// Returns the file without its UTF-8 byte order mark. Pipes work too.
// Throws std::runtime_error with `path` and the error.
std::string read_text_file(const std::string& path, std::size_t max_bytes);

}  // namespace allot
