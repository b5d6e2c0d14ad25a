#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// A syntax tree for JSON and YAML, which preserves line numbers and the exact text of numbers.
namespace allot::document {

inline constexpr std::size_t kMaxDepth = 16;

struct Node {
  enum class Type : std::uint8_t {
    kNull,
    kBoolean,
    kNumber,
    kString,
    kPlain,  // Unquoted YAML: a number, a boolean or a string, depending on its field.
    kMap,
    kList,
  };
  Type type = Type::kNull;
  int line = 0;
  std::string key;  // Set for a map member.
  std::string text;
  std::vector<Node> children;
};

enum class CommentPolicy : std::uint8_t { kReject, kSkip };

// Both throw InvalidInput, also for a duplicate key and for a tree that is too deep or too large.
Node parse_json(std::string_view text, CommentPolicy comments = CommentPolicy::kReject);
Node parse_yaml(std::string_view text);
// Allows comments.
bool is_json(std::string_view text);

// Builds a tree from parser events, and enforces the depth and size limits.
class Builder {
 public:
  explicit Builder(std::size_t source_bytes);

  [[nodiscard]] bool expects_key() const;
  // Returns the key whose value is being parsed, or an empty string.
  [[nodiscard]] const std::string& get_last_key() const { return key_; }
  void set_key(std::string text, int line);
  void add_node(Node node);
  void open_container(Node::Type type, int line);
  // Returns the innermost open map or list, to be passed to add_node().
  Node close_container();
  // Counts `node` against the limits, then returns a copy.
  Node copy_node(const Node& node, int line);
  Node take_root() { return std::move(root_); }

 private:
  void attach_key(Node& node);
  void account_bytes(std::size_t bytes, std::size_t depth, int line);
  void account_tree(const Node& node, std::size_t depth, int line);

  std::size_t remaining_bytes_;
  std::vector<Node> open_containers_;
  std::string key_;
  int key_line_ = 0;  // 0 if no key is pending.
  Node root_;
};

}  // namespace allot::document
