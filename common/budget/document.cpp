#include "common/budget/document.h"

#include <format>
#include <istream>
#include <nlohmann/json.hpp>
#include <utility>

#include "common/budget/serialization.h"
#include "common/process/log.h"

namespace allot::document {
namespace {

// Only YAML aliases can make a tree this much larger than its source.
constexpr std::size_t kMaxExpansionFactor = 128;
constexpr std::size_t kBaseTreeBytes = std::size_t{16} << 20;
constexpr std::size_t kMaxTreeBytes = std::size_t{512} << 20;

void reject_duplicate_keys(const Node& map) {
  std::vector<std::pair<std::string_view, int>> keys;
  keys.reserve(map.children.size());
  for (const Node& child : map.children) keys.emplace_back(child.key, child.line);
  std::ranges::sort(keys);
  const auto first = std::ranges::adjacent_find(keys, {}, [](auto& key) { return key.first; });
  if (first == keys.end()) return;
  throw InvalidInput(std::format("{} is a duplicate: it also appears on line {}",
                                 quote_untrusted(first->first), first->second),
                     std::next(first)->second);
}

using Json = nlohmann::json;

// Tracks the parser's line number, which SAX events do not include.
class LineCountingBuffer : public std::streambuf {
 public:
  explicit LineCountingBuffer(std::string_view text) : text_(text), counted_end_(text_.data()) {
    setg(text_.data(), text_.data(), text_.data() + text_.size());
  }

  // Excludes the last byte read, which is look-ahead after a number.
  int get_line() {
    char* const end = gptr() > counted_end_ ? gptr() - 1 : counted_end_;
    line_ += static_cast<int>(std::count(std::exchange(counted_end_, end), end, '\n'));
    return line_;
  }

 private:
  std::string text_;
  char* counted_end_;
  int line_ = 1;
};

class JsonReader : public Json::json_sax_t {
 public:
  explicit JsonReader(std::string_view text) : source_(text), builder_(text.size()) {}

  Node read(CommentPolicy comments) {
    std::istream stream(&source_);
    Json::sax_parse(stream, this, Json::input_format_t::json, /*strict=*/true,
                    comments == CommentPolicy::kSkip);
    return builder_.take_root();
  }

  bool null() override { return add_scalar(Node::Type::kNull, "null"); }
  bool boolean(bool value) override {
    return add_scalar(Node::Type::kBoolean, value ? "true" : "false");
  }
  bool number_integer(number_integer_t value) override { return add_number(std::to_string(value)); }
  bool number_unsigned(number_unsigned_t value) override {
    return add_number(std::to_string(value));
  }
  bool number_float(number_float_t /*value*/, const string_t& text) override {
    return add_number(text);
  }
  bool string(string_t& text) override { return add_scalar(Node::Type::kString, text); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open_container(Node::Type::kMap); }
  bool start_array(std::size_t /*size*/) override { return open_container(Node::Type::kList); }
  bool end_object() override { return close_container(); }
  bool end_array() override { return close_container(); }

  bool key(string_t& text) override {
    builder_.set_key(text, source_.get_line());
    return true;
  }

  // The message of `error` is not used: it may quote any amount of input, in any encoding.
  bool parse_error(std::size_t position, const std::string& token,
                   const nlohmann::detail::exception& error) override {
    constexpr int kNumberOverflow = 406;
    const std::string& field = builder_.get_last_key();
    throw InvalidInput(
        std::format("{}{} at byte {}, near {}", field.empty() ? "" : quote_untrusted(field) + ": ",
                    error.id == kNumberOverflow ? "number out of range" : "not valid JSON",
                    position, quote_untrusted(token)),
        source_.get_line());
  }

 private:
  bool add_number(std::string text) { return add_scalar(Node::Type::kNumber, std::move(text)); }

  bool add_scalar(Node::Type type, std::string text) {
    builder_.add_node({.type = type, .line = source_.get_line(), .text = std::move(text)});
    return true;
  }

  bool open_container(Node::Type type) {
    builder_.open_container(type, source_.get_line());
    return true;
  }

  bool close_container() {
    builder_.add_node(builder_.close_container());
    return true;
  }

  LineCountingBuffer source_;
  Builder builder_;
};

}  // namespace

Builder::Builder(std::size_t source_bytes)
    : remaining_bytes_(
          std::min(kMaxTreeBytes, kBaseTreeBytes + source_bytes * kMaxExpansionFactor)) {}

bool Builder::expects_key() const {
  return !open_containers_.empty() && open_containers_.back().type == Node::Type::kMap &&
         key_line_ == 0;
}

void Builder::set_key(std::string text, int line) {
  key_ = std::move(text);
  key_line_ = line;
}

void Builder::add_node(Node node) {
  attach_key(node);
  account_bytes(node.key.size() + node.text.size(), open_containers_.size(), node.line);
  if (open_containers_.empty()) {
    root_ = std::move(node);
  } else {
    open_containers_.back().children.push_back(std::move(node));
  }
}

void Builder::open_container(Node::Type type, int line) {
  account_bytes(0, open_containers_.size(), line);
  attach_key(open_containers_.emplace_back(Node{.type = type, .line = line}));
}

Node Builder::close_container() {
  Node node = std::move(open_containers_.back());
  open_containers_.pop_back();
  if (node.type == Node::Type::kMap) reject_duplicate_keys(node);
  return node;
}

Node Builder::copy_node(const Node& node, int line) {
  account_tree(node, open_containers_.size(), line);
  return node;
}

// A map member has the line number of its key.
void Builder::attach_key(Node& node) {
  if (key_line_ == 0) return;
  node.key = std::exchange(key_, {});
  node.line = std::exchange(key_line_, 0);
}

void Builder::account_bytes(std::size_t bytes, std::size_t depth, int line) {
  if (depth > kMaxDepth) {
    throw InvalidInput(std::format("nested deeper than {} levels", kMaxDepth), line);
  }
  bytes += sizeof(Node);
  if (bytes > remaining_bytes_)
    throw InvalidInput("too many values, counting those of aliases", line);
  remaining_bytes_ -= bytes;
}

// NOLINTNEXTLINE(misc-no-recursion): account_bytes() bounds the depth.
void Builder::account_tree(const Node& node, std::size_t depth, int line) {
  account_bytes(node.key.size() + node.text.size(), depth, line);
  for (const Node& child : node.children) account_tree(child, depth + 1, line);
}

Node parse_json(std::string_view text, CommentPolicy comments) {
  // The parser would treat a NUL as the end of input.
  if (text.contains('\0')) {
    throw InvalidInput("not valid JSON in UTF-8: it contains a NUL byte");
  }
  return JsonReader(text).read(comments);
}

bool is_json(std::string_view text) { return Json::accept(text, /*ignore_comments=*/true); }

}  // namespace allot::document
