#pragma once

#include <array>
#include <bitset>
#include <memory>
#include <string>

#include "agent/frontend/shared/field_constraint.h"

namespace allot::agent::api {

inline constexpr std::size_t kMaxBodyBytes = runtime::kMaxRequestBytes;

// The object that contains a field: one of the three requests, or an element of `checks`.
enum FieldScope : std::uint8_t {
  kCheckScope = 1,
  kSettleScope = 2,
  kChargeScope = 4,
  kItemScope = 8
};

enum class Field : std::uint8_t {
  kBudget,
  kKey,
  kTier,
  kCost,
  kKeep,
  kPeek,
  kReserve,
  kHoldMs,
  kWaitMs,
  kChecks,
  kTicket,
  kActualCost,
  kCosts,
  kId,
};
inline constexpr std::size_t kFieldCount = static_cast<std::size_t>(Field::kId) + 1;

enum class ValueType : std::uint8_t { kString, kNumber, kBool, kArray, kObject, kNull, kUntyped };

// An unparsed value. Query values are kUntyped, and may be read as any scalar.
struct RawValue {
  ValueType type = ValueType::kUntyped;
  std::string_view text;
};

// The valid fields of one object.
class FieldValues {
 public:
  [[nodiscard]] bool contains(Field field) const { return present_[to_index(field)]; }
  [[nodiscard]] std::string_view get_string(Field field,
                                            std::string_view default_value = {}) const {
    return contains(field) ? values_[to_index(field)].text : default_value;
  }
  [[nodiscard]] std::int64_t get_number(Field field, std::int64_t default_value = 0) const {
    return contains(field) ? values_[to_index(field)].number : default_value;
  }

  void set_value(Field field, std::string_view text, std::int64_t number) {
    present_[to_index(field)] = true;
    values_[to_index(field)] = {text, number};
  }
  void clear() { present_.reset(); }

 private:
  struct Value {
    std::string_view text;
    std::int64_t number = 0;
  };
  static constexpr std::size_t to_index(Field field) { return static_cast<std::size_t>(field); }

  std::bitset<kFieldCount> present_;
  std::array<Value, kFieldCount> values_;
};

struct SettleRequest {
  std::string_view ticket;
  std::span<const ActualCost> costs;
};

struct ChargeRequest {
  CheckItem item;
  std::string_view id;
};

// Parses requests from a query or a JSON body, and does not allocate in the steady state. A result
// is a view of the arguments and the reader, valid until the next call. After nullopt, see
// get_error().
class RequestReader {
 public:
  RequestReader();
  ~RequestReader();

  std::optional<Check> read_check(std::string_view query, std::string_view body);
  std::optional<SettleRequest> read_settle(std::string_view query, std::string_view body);
  std::optional<ChargeRequest> read_charge(std::string_view query, std::string_view body);

  [[nodiscard]] const std::string& get_error() const { return error_; }

 private:
  class JsonHandler;
  struct JsonParser;

  // Each of these that returns false has set `error_`.
  bool read_fields(FieldScope scope, std::string_view query, std::string_view body);
  bool read_query(std::string_view query);
  bool read_json(std::string_view body);
  bool set_field(std::string_view name, RawValue value);
  // Makes set_field() write to a new element of `checks`, until `in_item_` is cleared.
  bool begin_item();
  // Adds a member of `costs`.
  bool add_cost(std::string_view budget, RawValue value);
  bool collect_items();
  bool add_item(const FieldValues& item_fields);
  bool set_error(std::string error);
  bool set_field_error(std::string_view name, std::string_view error_message);

  FieldScope scope_ = kCheckScope;
  bool in_item_ = false;
  FieldValues fields_;
  std::array<FieldValues, kMaxCheckItems> item_fields_;
  std::size_t item_count_ = 0;
  std::inplace_vector<CheckItem, kMaxCheckItems> items_;
  std::inplace_vector<ActualCost, kMaxCheckItems> costs_;
  std::string decoded_;
  std::string error_;
  std::unique_ptr<JsonParser> json_parser_;
};

}  // namespace allot::agent::api
