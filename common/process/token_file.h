#pragma once

#include <shared_mutex>
#include <string>
#include <string_view>
#include <vector>

namespace allot {

// Access tokens, one per line. Thread-safe. Errors name the file but never show its contents.
class TokenFile {
 public:
  // Throws std::runtime_error if the file is unreadable or contains no token.
  explicit TokenFile(std::string path);

  // Throws as the constructor does, and then keeps the old tokens.
  void reload();

  // Compares in constant time.
  [[nodiscard]] bool is_valid_token(std::string_view candidate) const;

  // Returns the token that a client sends.
  [[nodiscard]] std::string get_first_token() const;

 private:
  std::string path_;
  mutable std::shared_mutex mutex_;
  std::vector<std::string> tokens_;
};

}  // namespace allot
