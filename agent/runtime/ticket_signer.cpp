#include "agent/runtime/ticket_signer.h"

#include <sodium.h>

#include <bit>
#include <cstring>
#include <stdexcept>

namespace allot::agent::runtime {
namespace {

struct SignedTicket {
  Ticket ticket;
  std::uint64_t signature = 0;
};
using TicketWords = std::array<std::uint64_t, 3>;
using HexDigitWords = std::array<std::uint64_t, 6>;  // Eight digits in each word.

constexpr std::uint64_t kLowBitMask = 0x0101'0101'0101'0101;
constexpr std::uint64_t kLowNibbleMask = 15 * kLowBitMask;

// Convert eight digits at once, with no branch or table, so that they run in constant time.
std::uint64_t encode_hex_word(std::uint64_t word) {
  const std::uint64_t values = word & kLowNibbleMask;
  const std::uint64_t letters = (values + 6 * kLowBitMask) >> 4U & kLowBitMask;
  return values + '0' * kLowBitMask + ('a' - '9' - 1) * letters;
}
std::uint64_t decode_hex_word(std::uint64_t digits) {
  return ((digits & kLowNibbleMask) + 9 * (digits >> 6U & kLowBitMask)) & kLowNibbleMask;
}

TicketText encode_ticket(const SignedTicket& signed_ticket) {
  const auto words = std::bit_cast<TicketWords>(signed_ticket);
  HexDigitWords digits{};
  for (std::size_t i = 0; i < digits.size(); ++i)
    digits[i] = encode_hex_word(words[i / 2] >> i % 2 * 4);
  return std::bit_cast<TicketText>(digits);
}

// If `text` is not lowercase hexadecimal, the result does not encode back to it.
SignedTicket decode_ticket(std::string_view text) {
  HexDigitWords digits{};
  std::memcpy(digits.data(), text.data(), sizeof digits);
  TicketWords words{};
  for (std::size_t i = 0; i < digits.size(); ++i)
    words[i / 2] |= decode_hex_word(digits[i]) << i % 2 * 4;
  return std::bit_cast<SignedTicket>(words);
}

}  // namespace

TicketSigner::TicketSigner() {
  static_assert(sizeof(key_) == crypto_shorthash_KEYBYTES);
  if (sodium_init() < 0) throw std::runtime_error("libsodium failed to start");
  crypto_shorthash_keygen(key_.data());
}

std::uint64_t TicketSigner::compute_signature(Ticket ticket) const {
  const auto bytes = std::bit_cast<std::array<unsigned char, sizeof(Ticket)>>(ticket);
  std::array<unsigned char, crypto_shorthash_BYTES> hash{};
  crypto_shorthash(hash.data(), bytes.data(), bytes.size(), key_.data());
  return std::bit_cast<std::uint64_t>(hash);
}

TicketText TicketSigner::sign_ticket(Ticket ticket) const {
  return encode_ticket({ticket, compute_signature(ticket)});
}

// The signature is compared as one word, and so in constant time.
std::optional<Ticket> TicketSigner::verify_ticket(std::string_view text) const {
  if (text.size() != TicketText::kSize) return std::nullopt;
  const SignedTicket signed_ticket = decode_ticket(text);
  if (encode_ticket(signed_ticket).get_view() != text ||
      signed_ticket.signature != compute_signature(signed_ticket.ticket)) {
    return std::nullopt;
  }
  return signed_ticket.ticket;
}

}  // namespace allot::agent::runtime
