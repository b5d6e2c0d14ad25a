#pragma once

#include <span>
#include <string_view>

namespace allot::coordinator::dashboard {

struct EmbeddedFile {
  std::string_view name;
  std::string_view bytes;
};

// Returns the files of page/ and Chart.js. embed.cmake generates the definition.
std::span<const EmbeddedFile> get_embedded_files();

}  // namespace allot::coordinator::dashboard
