#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <string_view>

namespace allot::agent {

// A string builder on the stack. An append that exceeds kCapacity is dropped. It is not a
// boost::static_string, because that makes the reply writers slower.
template <std::size_t kCapacity>
class FixedString {
 public:
  // Not defaulted, or value-initialisation would clear the bytes.
  FixedString() {}  // NOLINT(modernize-use-equals-default,cppcoreguidelines-pro-type-member-init)

  // Inlined, so that a literal is copied as whole words.
  [[gnu::always_inline]] FixedString& operator<<(std::string_view text) {
    if (text.size() > kCapacity - size_) return *this;
    size_ += text.copy(bytes_.data() + size_, text.size());
    return *this;
  }

  FixedString& operator<<(std::int64_t number) {
    const auto [end, error] = std::to_chars(bytes_.data() + size_, bytes_.end(), number);
    if (error == std::errc()) size_ = end - bytes_.data();
    return *this;
  }

  [[nodiscard]] std::string_view get_view() const { return {bytes_.data(), size_}; }

 private:
  std::size_t size_ = 0;
  std::array<char, kCapacity> bytes_;
};

}  // namespace allot::agent
