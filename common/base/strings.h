#pragma once

#include <ranges>
#include <string>
#include <string_view>

namespace allot {

std::string join_strings(const auto& strings, std::string_view separator) {
  return strings | std::views::join_with(separator) | std::ranges::to<std::string>();
}

}  // namespace allot
