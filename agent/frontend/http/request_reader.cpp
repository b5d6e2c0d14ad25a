#include "agent/frontend/http/request_reader.h"

#include <boost/json/basic_parser_impl.hpp>

#include <algorithm>

#include "common/http/request.h"

namespace allot::agent::api {
namespace {

namespace bounds = runtime::bounds;

struct FieldRule : runtime::FieldConstraint {
  Field field;
  unsigned scopes;
  ValueType type = is_string ? ValueType::kString : ValueType::kNumber;
};

constexpr unsigned kItemScopes = kCheckScope | kItemScope | kChargeScope;
constexpr FieldRule kActualCostRule{bounds::kActualCost, Field::kActualCost, kSettleScope};
constexpr std::array<FieldRule, kFieldCount> kFieldRules{{
    {bounds::kBudget, Field::kBudget, kItemScopes},
    {bounds::kKey, Field::kKey, kItemScopes},
    {bounds::kCost, Field::kCost, kItemScopes},
    {bounds::kTier, Field::kTier, kItemScopes},
    {bounds::kKeep, Field::kKeep, kCheckScope | kItemScope},
    {{"peek"}, Field::kPeek, kCheckScope, ValueType::kBool},
    {{"reserve"}, Field::kReserve, kCheckScope, ValueType::kBool},
    {bounds::kHoldMs, Field::kHoldMs, kCheckScope},
    {bounds::kWaitMs, Field::kWaitMs, kCheckScope},
    {{"checks"}, Field::kChecks, kCheckScope, ValueType::kArray},
    {bounds::kTicket, Field::kTicket, kSettleScope},
    kActualCostRule,
    {{"costs"}, Field::kCosts, kSettleScope, ValueType::kObject},
    {bounds::kId, Field::kId, kChargeScope},
}};

const FieldRule* find_rule(std::string_view name, FieldScope scope) {
  const auto* found = std::ranges::find_if(kFieldRules, [&](const FieldRule& rule) {
    return (rule.scopes & scope) != 0 && rule.name == name;
  });
  return found == kFieldRules.end() ? nullptr : found;
}

std::string format_field_names(FieldScope scope) {
  std::string names;
  for (const FieldRule& rule : kFieldRules) {
    if ((rule.scopes & scope) != 0) names.append(names.empty() ? "" : ", ").append(rule.name);
  }
  return names;
}

std::optional<std::int64_t> parse_bool(std::string_view text) {
  if (text == "true" || text == "1") return 1;
  if (text == "false" || text == "0") return 0;
  return std::nullopt;
}

// Returns the integer, boolean or string length of `value`, if it satisfies `rule`. Inlined,
// because returning the optional through memory costs more than the validation.
[[gnu::always_inline]] inline std::optional<std::int64_t> validate_value(const FieldRule& rule,
                                                                         RawValue value) {
  if (rule.type == ValueType::kArray || rule.type == ValueType::kObject) {
    return value.type == rule.type ? std::optional<std::int64_t>(0) : std::nullopt;
  }
  if (value.type != rule.type && value.type != ValueType::kUntyped) return std::nullopt;
  if (rule.type == ValueType::kBool) return parse_bool(value.text);
  const auto number =
      rule.type == ValueType::kString ? std::ssize(value.text) : runtime::parse_integer(value.text);
  if (!number || !rule.contains(*number)) return std::nullopt;
  return number;
}

std::string format_rule_requirement(const FieldRule& rule) {
  switch (rule.type) {
    case ValueType::kString:
    case ValueType::kNumber:
      return rule.format_requirement();
    case ValueType::kBool:
      return "must be true or false";
    case ValueType::kArray:
      return "must be an array, in a JSON body";
    default:
      return "must be an object, in a JSON body";
  }
}

}  // namespace

using std::chrono::milliseconds;

std::optional<Check> RequestReader::read_check(std::string_view query, std::string_view body) {
  if (!read_fields(kCheckScope, query, body) || !collect_items()) return std::nullopt;
  Check check{.items = items_,
              .peek = fields_.get_number(Field::kPeek) != 0,
              .reserve = fields_.get_number(Field::kReserve) != 0,
              .max_wait = milliseconds(fields_.get_number(Field::kWaitMs))};
  if (fields_.contains(Field::kHoldMs))
    check.ticket_ttl = milliseconds(fields_.get_number(Field::kHoldMs));
  const std::string_view conflict = runtime::find_option_conflict(check);
  if (conflict.empty()) return check;
  set_error(std::string(conflict));
  return std::nullopt;
}

std::optional<SettleRequest> RequestReader::read_settle(std::string_view query,
                                                        std::string_view body) {
  if (!read_fields(kSettleScope, query, body)) return std::nullopt;
  const bool has_single_cost = fields_.contains(Field::kActualCost);
  if (!fields_.contains(Field::kTicket)) set_error("'ticket' is required");
  if (has_single_cost && fields_.contains(Field::kCosts))
    set_error("give 'cost' or 'costs', not both");
  if (!get_error().empty()) return std::nullopt;
  if (has_single_cost) costs_.push_back({.cost = Tokens(fields_.get_number(Field::kActualCost))});
  return SettleRequest{fields_.get_string(Field::kTicket), costs_};
}

std::optional<ChargeRequest> RequestReader::read_charge(std::string_view query,
                                                        std::string_view body) {
  if (!read_fields(kChargeScope, query, body) || !collect_items()) return std::nullopt;
  return ChargeRequest{items_.front(), fields_.get_string(Field::kId)};
}

bool RequestReader::read_fields(FieldScope scope, std::string_view query, std::string_view body) {
  scope_ = scope;
  in_item_ = false;
  fields_.clear();
  item_count_ = 0;
  costs_.clear();
  error_.clear();
  if (body.empty()) return read_query(query);
  if (query.empty()) return read_json(body);
  return set_error(
      std::format("fields go in the query or the body, not both; the query is '{}'", query));
}

bool RequestReader::read_query(std::string_view query) {
  http::Query parameters(query, decoded_);
  while (const auto parameter = parameters.read_next()) {
    if (parameter->malformed) {
      return set_error(std::format("'{}' has a malformed % escape", parameter->name));
    }
    if (!set_field(parameter->name, {ValueType::kUntyped, parameter->value})) return false;
  }
  return true;
}

bool RequestReader::collect_items() {
  items_.clear();
  if (!fields_.contains(Field::kChecks)) return add_item(fields_);
  if (fields_.contains(Field::kBudget) || fields_.contains(Field::kKey) ||
      fields_.contains(Field::kCost)) {
    return set_error("with 'checks', put 'budget', 'key' and 'cost' in its entries");
  }
  if (item_count_ == 0) return set_error("'checks' is empty");
  return std::ranges::all_of(
      std::span(item_fields_).first(item_count_),
      [this](const FieldValues& item_fields) { return add_item(item_fields); });
}

bool RequestReader::add_item(const FieldValues& item_fields) {
  if (!item_fields.contains(Field::kBudget)) {
    return set_error(&item_fields == &fields_
                         ? "'budget' is required"
                         : std::format("'checks[{}].budget' is required", items_.size()));
  }
  items_.push_back({.budget = item_fields.get_string(Field::kBudget),
                    .key = item_fields.get_string(Field::kKey),
                    .tier = item_fields.get_string(Field::kTier, fields_.get_string(Field::kTier)),
                    .cost = Tokens(item_fields.get_number(Field::kCost, 1)),
                    .min_remaining = Tokens(
                        item_fields.get_number(Field::kKeep, fields_.get_number(Field::kKeep)))});
  return true;
}

bool RequestReader::set_field(std::string_view name, RawValue value) {
  const FieldScope scope = in_item_ ? kItemScope : scope_;
  FieldValues& fields = in_item_ ? item_fields_[item_count_ - 1] : fields_;
  const FieldRule* rule = find_rule(name, scope);
  if (rule == nullptr)
    return set_field_error(name, "is not a field here; use " + format_field_names(scope));
  if (fields.contains(rule->field)) return set_field_error(name, "is given more than once");
  const auto number = validate_value(*rule, value);
  if (!number) return set_field_error(name, format_rule_requirement(*rule));
  fields.set_value(rule->field, value.text, *number);
  return true;
}

bool RequestReader::begin_item() {
  if (item_count_ == kMaxCheckItems)
    return set_error(std::format("'checks' may hold at most {}", kMaxCheckItems));
  item_fields_[item_count_++].clear();
  in_item_ = true;
  return true;
}

bool RequestReader::add_cost(std::string_view budget, RawValue value) {
  const auto reject = [&](std::string_view error_message) {
    return set_field_error(std::format("costs.{}", budget), error_message);
  };
  if (costs_.size() == kMaxCheckItems)
    return set_error(std::format("'costs' may hold at most {}", kMaxCheckItems));
  if (budget.empty()) return set_error("'costs' has an empty budget name");
  if (std::ranges::contains(costs_, budget, &ActualCost::budget)) {
    return reject("is given more than once");
  }
  const auto cost = validate_value(kActualCostRule, value);
  if (!cost) return reject(format_rule_requirement(kActualCostRule));
  costs_.push_back({budget, Tokens(*cost)});
  return true;
}

bool RequestReader::set_error(std::string error) {
  error_ = std::move(error);
  return false;
}

bool RequestReader::set_field_error(std::string_view name, std::string_view error_message) {
  const std::string prefix = in_item_ ? std::format("checks[{}].", item_count_ - 1) : "";
  return set_error(
      std::format("'{}{}' {}", prefix, name.substr(0, 2 * kMaxNameBytes), error_message));
}

namespace json = boost::json;

// Passes parser events to the reader, and stops at any structure that no request has.
class RequestReader::JsonHandler {
 public:
  using ErrorCode = json::error_code;
  using StringView = json::string_view;

  // NOLINTBEGIN(readability-identifier-naming): Boost's names.
  static constexpr std::size_t max_array_size = kMaxBodyBytes;
  static constexpr std::size_t max_object_size = kMaxBodyBytes;
  static constexpr std::size_t max_string_size = kMaxBodyBytes;
  static constexpr std::size_t max_key_size = kMaxBodyBytes;
  // NOLINTEND(readability-identifier-naming)

  explicit JsonHandler(RequestReader& reader) : reader_(reader) {}

  // Decoded text never exceeds `body_size`, so `buffer_` never reallocates and views stay valid.
  void begin_parse(std::size_t body_size) {
    buffer_.clear();
    buffer_.reserve(body_size);
    token_offset_ = 0;
    state_ = ParseState::kTopLevel;
  }

  bool on_object_begin(ErrorCode& error) { return handle_value({ValueType::kObject}, error); }
  bool on_array_begin(ErrorCode& error) { return handle_value({ValueType::kArray}, error); }
  bool on_object_end(auto&&... /*unused*/) { return end_container(); }
  bool on_array_end(auto&&... /*unused*/) { return end_container(); }
  bool on_key_part(StringView part, auto&&... /*unused*/) { return append_part(part); }
  bool on_string_part(StringView part, auto&&... /*unused*/) { return append_part(part); }
  bool on_number_part(StringView part, auto&&... /*unused*/) { return append_part(part); }
  bool on_key(StringView part, auto&&... /*unused*/) {
    field_name_ = finish_token(part);
    return true;
  }
  bool on_string(StringView part, std::size_t /*size*/, ErrorCode& error) {
    return handle_value({ValueType::kString, finish_token(part)}, error);
  }
  bool on_int64(auto /*value*/, StringView part, ErrorCode& error) {
    return on_number(part, error);
  }
  bool on_uint64(auto /*value*/, StringView part, ErrorCode& error) {
    return on_number(part, error);
  }
  bool on_double(auto /*value*/, StringView part, ErrorCode& error) {
    return on_number(part, error);
  }
  bool on_bool(bool flag, ErrorCode& error) {
    return handle_value({ValueType::kBool, flag ? "1" : "0"}, error);
  }
  bool on_null(ErrorCode& error) { return handle_value({ValueType::kNull}, error); }

  static bool on_document_begin(ErrorCode& /*error*/) { return true; }
  static bool on_document_end(ErrorCode& /*error*/) { return true; }
  static bool on_comment_part(StringView /*part*/, ErrorCode& /*error*/) { return true; }
  static bool on_comment(StringView /*part*/, ErrorCode& /*error*/) { return true; }

 private:
  enum class ParseState : std::uint8_t { kTopLevel, kRequest, kChecks, kItem, kCosts };

  bool append_part(StringView part) {
    buffer_.append(part.data(), part.size());
    return true;
  }

  std::string_view finish_token(StringView part) {
    append_part(part);
    return std::string_view(buffer_).substr(std::exchange(token_offset_, buffer_.size()));
  }

  bool on_number(StringView part, ErrorCode& error) {
    return handle_value({ValueType::kNumber, finish_token(part)}, error);
  }

  bool handle_value(RawValue value, ErrorCode& error) {
    if (!store_value(value)) {
      error = json::error::syntax;
      return false;
    }
    if (value.type == ValueType::kArray) state_ = ParseState::kChecks;
    if (value.type == ValueType::kObject) state_ = get_nested_state();
    return true;
  }

  bool store_value(RawValue value) {
    const bool is_object = value.type == ValueType::kObject;
    switch (state_) {
      case ParseState::kTopLevel:
        return is_object || reader_.set_error("the body must be a JSON object");
      case ParseState::kChecks:
        return is_object ? reader_.begin_item()
                         : reader_.set_error("'checks' must hold only objects");
      case ParseState::kCosts:
        return reader_.add_cost(field_name_, value);
      default:
        return reader_.set_field(field_name_, value);
    }
  }

  [[nodiscard]] ParseState get_nested_state() const {
    if (state_ == ParseState::kTopLevel) return ParseState::kRequest;
    return state_ == ParseState::kChecks ? ParseState::kItem : ParseState::kCosts;
  }

  bool end_container() {
    reader_.in_item_ = false;
    state_ = state_ == ParseState::kItem ? ParseState::kChecks : ParseState::kRequest;
    return true;
  }

  RequestReader& reader_;
  ParseState state_ = ParseState::kTopLevel;
  std::string buffer_;
  std::size_t token_offset_ = 0;
  std::string_view field_name_;
};

struct RequestReader::JsonParser : json::basic_parser<JsonHandler> {
  using basic_parser::basic_parser;
};

RequestReader::RequestReader()
    : json_parser_(std::make_unique<JsonParser>(json::parse_options(), *this)) {}

RequestReader::~RequestReader() = default;

bool RequestReader::read_json(std::string_view body) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (body.starts_with(kByteOrderMark)) body.remove_prefix(kByteOrderMark.size());
  json_parser_->reset();
  json_parser_->handler().begin_parse(body.size());
  json::error_code error;
  const std::size_t consumed_bytes =
      json_parser_->write_some(false, body.data(), body.size(), error);
  if (!error && consumed_bytes < body.size()) error = json::error::extra_data;
  if (!error) return true;
  if (!error_.empty()) return false;
  return set_error(
      std::format("the body is not valid JSON: {} at byte {}", error.message(), consumed_bytes));
}

}  // namespace allot::agent::api
