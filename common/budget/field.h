#pragma once

#include <array>
#include <initializer_list>
#include <optional>
#include <span>

#include "common/budget/document.h"
#include "common/budget/serialization.h"

namespace allot::document {

// Template engines quote every value, so a file may quote a number or a boolean.
enum class Quoting : std::uint8_t { kStringsOnly, kAnyScalar };

// A node with its path and typed readers. An invalid value throws InvalidInput with that path. A
// field must not outlive its parent.
class Field {
 public:
  explicit Field(const Node& root, Quoting quoting = Quoting::kStringsOnly)
      : node_(&root), quoting_(quoting) {}
  Field(const Node& node, const Field* parent)
      : node_(&node), parent_(parent), quoting_(parent->quoting_) {}

  [[noreturn]] void fail(std::string_view message) const;
  // Fails with "must be `expected`, not VALUE".
  [[noreturn]] void fail_expecting(std::string_view expected) const;
  // Calls `function`, and prefixes this field's path to an InvalidInput that it throws.
  template <class Function>
  auto with_error_path(Function function) const {
    try {
      return function();
    } catch (const InvalidInput& error) {
      fail(error.what());
    }
  }

  [[nodiscard]] const std::string& get_key() const { return node_->key; }
  [[nodiscard]] bool is_null() const { return node_->type == Node::Type::kNull; }
  [[nodiscard]] bool read_bool() const;
  [[nodiscard]] std::int64_t read_integer(std::int64_t min, std::int64_t max) const;
  [[nodiscard]] double read_double(double min, double max) const;
  [[nodiscard]] const std::string& read_string(std::size_t max_bytes) const;
  // Returns the index of the value in `names`, ignoring case.
  [[nodiscard]] std::size_t read_enum(std::span<const std::string_view> names) const;

  // Return the children of a map and of a list. Null has none.
  [[nodiscard]] std::vector<Field> read_members(std::size_t max) const;
  [[nodiscard]] std::vector<Field> read_items(std::size_t max) const;

  // Requires a map whose keys are all in `keys` or equal to a non-empty `extra_key`.
  void validate_keys(std::initializer_list<std::string_view> keys,
                     std::string_view extra_key = {}) const;
  [[nodiscard]] std::optional<Field> find(std::string_view key) const;
  [[nodiscard]] Field require(std::string_view key) const;

 private:
  [[nodiscard]] std::string get_path() const;
  [[nodiscard]] bool is_readable_as(Node::Type type) const;
  [[nodiscard]] std::vector<Field> get_children(std::size_t max) const;

  const Node* node_;
  const Field* parent_ = nullptr;
  Quoting quoting_;
};

// Whether `text` is 1 to kMaxNameBytes of ASCII letters, digits and `punctuation`.
bool has_only_characters(std::string_view text, std::string_view punctuation);

// Returns a decimal such as 2.5 or 1e6, times `unit`, if that is an integer from 0 to 10^18.
std::optional<std::int64_t> scale_decimal(std::string_view text, std::int64_t unit);

}  // namespace allot::document
