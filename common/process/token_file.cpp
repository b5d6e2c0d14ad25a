#include "common/process/token_file.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>

#include "common/process/text_file.h"

namespace allot {
namespace {

constexpr std::size_t kMaxFileBytes = 1 << 20;

std::vector<std::string> read_tokens(const std::string& path) {
  std::vector<std::string> tokens = absl::StrSplit(read_text_file(path, kMaxFileBytes),
                                                   absl::ByAnyChar("\r\n"), absl::SkipWhitespace());
  if (tokens.empty()) throw std::runtime_error(path + " contains no token");
  for (std::string& token : tokens) {
    absl::StripAsciiWhitespace(&token);
    if (std::ranges::any_of(token, absl::ascii_iscntrl)) {
      throw std::runtime_error(path + " contains a control character, which is invalid in HTTP");
    }
  }
  return tokens;
}

}  // namespace

TokenFile::TokenFile(std::string path) : path_(std::move(path)), tokens_(read_tokens(path_)) {}

void TokenFile::reload() {
  auto tokens = read_tokens(path_);
  const std::unique_lock lock(mutex_);
  tokens_ = std::move(tokens);
}

bool TokenFile::is_valid_token(std::string_view candidate) const {
  const std::shared_lock lock(mutex_);
  bool found = false;
  for (const std::string& token : tokens_) {
    found |= token.size() == candidate.size() &&
             CRYPTO_memcmp(token.data(), candidate.data(), token.size()) == 0;
  }
  return found;
}

std::string TokenFile::get_first_token() const {
  const std::shared_lock lock(mutex_);
  return tokens_.front();
}

}  // namespace allot
