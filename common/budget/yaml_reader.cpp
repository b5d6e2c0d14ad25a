#include <absl/strings/str_replace.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <format>
#include <set>
#include <sstream>

#include "common/budget/document.h"
#include "common/budget/serialization.h"
#include "common/process/log.h"

namespace allot::document {
namespace {

// Represents an unquoted <<. It is invalid UTF-8, so it cannot collide with another key.
constexpr std::string_view kMergeKey = "<<\xFF";

int get_mark_line(const YAML::Mark& mark) { return mark.line + 1; }

Node::Type get_scalar_type(std::string_view tag, int line) {
  if (tag == "?") return Node::Type::kPlain;
  if (tag == "!" || tag == "tag:yaml.org,2002:str") return Node::Type::kString;
  throw InvalidInput(std::format("the tag {} is not supported", quote_untrusted(tag)), line);
}

// `<<: *other` adds the members that a map lacks, from one map or a list of them.
void apply_merge_key(Node& map) {
  const auto found = std::ranges::find(map.children, kMergeKey, &Node::key);
  if (found == map.children.end()) return;
  Node from = std::move(*found);
  map.children.erase(found);
  std::set<std::string> keys;
  for (const Node& child : map.children) keys.insert(child.key);
  const auto merge_members = [&](Node& other) {
    if (other.type != Node::Type::kMap) throw InvalidInput("<< takes a map", from.line);
    for (Node& child : other.children) {
      if (keys.insert(child.key).second) map.children.push_back(std::move(child));
    }
  };
  if (from.type == Node::Type::kList) {
    std::ranges::for_each(from.children, merge_members);
  } else {
    merge_members(from);
  }
}

// yaml-cpp reads LF and CRLF, but not the lone CR that YAML also allows.
std::string normalize_line_endings(std::string_view text) {
  if (text.contains('\n')) return std::string(text);
  return absl::StrReplaceAll(std::string(text), {{"\r", "\n"}});
}

// Quotes the line with escapes, because the error is often a tab or a no-break space.
InvalidInput make_syntax_error(const YAML::Exception& error, const std::string& text) {
  std::istringstream lines(text);
  std::string line;
  std::string hint;
  for (int number = 1; number <= get_mark_line(error.mark); ++number) {
    std::getline(lines, line);
    // The parser treats a no-break space as text, and so fails only on a later line.
    if (line.contains("\xC2\xA0"))
      hint = std::format("; line {} has a no-break space, which is not a space in YAML", number);
  }
  if (line.contains('\t')) hint = "; YAML is indented with spaces, not tabs";
  return InvalidInput(std::format("not valid YAML or JSON: {} at or just before {}{}",
                                  quote_untrusted(error.msg), quote_untrusted(line), hint),
                      get_mark_line(error.mark));
}

class YamlReader : public YAML::EventHandler {
 public:
  explicit YamlReader(std::size_t bytes) : builder_(bytes) {}
  Node take_root() { return builder_.take_root(); }

  void OnDocumentStart(const YAML::Mark& mark) override { document_line_ = get_mark_line(mark); }
  void OnDocumentEnd() override { ++document_count_; }

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    // Ignores the empty document that a trailing `---` starts. Only one is ignored, because the
    // parser yields empty documents indefinitely at a stray comma.
    if (document_count_ == 1 && open_anchors_.empty()) return;
    add_node({.line = expect_value(mark), .text = "null"}, anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const int line = expect_value(mark);
    const auto found = anchored_nodes_.find(anchor);
    if (found == anchored_nodes_.end())
      throw InvalidInput("an alias is inside its own anchor", line);
    builder_.add_node(builder_.copy_node(found->second, line));
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    const int line = get_mark_line(mark);
    if (!is_utf8(value)) {
      throw InvalidInput(
          std::format("{} is not UTF-8; save the file as UTF-8", quote_untrusted(value)), line);
    }
    const Node::Type type = get_scalar_type(tag, line);
    const bool merges = type == Node::Type::kPlain && value == "<<";
    if (builder_.expects_key())
      return builder_.set_key(merges ? std::string(kMergeKey) : value, line);
    add_node({.type = type, .line = expect_value(mark), .text = value}, anchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_container(Node::Type::kList, mark, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_container(Node::Type::kMap, mark, anchor);
  }
  void OnSequenceEnd() override { close_container(); }
  void OnMapEnd() override { close_container(); }

 private:
  [[nodiscard]] int expect_value(const YAML::Mark& mark) const {
    if (document_count_ > 0) {
      throw InvalidInput("more follows the first YAML document; a file may contain only one",
                         document_line_);
    }
    if (builder_.expects_key()) {
      throw InvalidInput("a key must be text; put quotes around null, ~, * and [",
                         get_mark_line(mark));
    }
    return get_mark_line(mark);
  }

  void add_node(Node node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchored_nodes_[anchor] = builder_.copy_node(node, node.line);
    builder_.add_node(std::move(node));
  }

  void open_container(Node::Type type, const YAML::Mark& mark, YAML::anchor_t anchor) {
    builder_.open_container(type, expect_value(mark));
    open_anchors_.push_back(anchor);
  }

  void close_container() {
    Node node = builder_.close_container();
    if (node.type == Node::Type::kMap) apply_merge_key(node);
    add_node(std::move(node), open_anchors_.back());
    open_anchors_.pop_back();
  }

  Builder builder_;
  std::vector<YAML::anchor_t> open_anchors_;
  std::map<YAML::anchor_t, Node> anchored_nodes_;
  int document_count_ = 0;
  int document_line_ = 0;
};

}  // namespace

Node parse_yaml(std::string_view text) {
  std::istringstream stream(normalize_line_endings(text));
  YamlReader reader(text.size());
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(reader)) {
    }
  } catch (const YAML::Exception& error) {
    throw make_syntax_error(error, stream.str());
  }
  return reader.take_root();
}

}  // namespace allot::document
