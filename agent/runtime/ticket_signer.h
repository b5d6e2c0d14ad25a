#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "agent/core/check.h"

namespace allot::agent::runtime {

// A signed ticket in hexadecimal, as clients receive it.
struct TicketText {
  static constexpr std::size_t kSize = 48;
  std::array<char, kSize> digits{};

  [[nodiscard]] std::string_view get_view() const { return {digits.data(), kSize}; }
};

// Signs tickets with a random per-instance key, so that they cannot be guessed. Thread-safe.
class TicketSigner {
 public:
  TicketSigner();

  [[nodiscard]] TicketText sign_ticket(Ticket ticket) const;
  // Returns nullopt unless sign_ticket() produced `text`. Its timing does not leak the signature.
  [[nodiscard]] std::optional<Ticket> verify_ticket(std::string_view text) const;

 private:
  [[nodiscard]] std::uint64_t compute_signature(Ticket ticket) const;

  std::array<unsigned char, 16> key_{};
};

}  // namespace allot::agent::runtime
