#include "agent/runtime/catalog_snapshot.h"

#include <absl/strings/escaping.h>

#include <charconv>
#include <format>

#include "common/budget/budgets_file.h"
#include "common/wire/shard.h"

// allot-agent-data FORMAT
// fleet SIZE
// budget NAME ID GENERATION JSON
// override BUDGET BASE64-KEY JSON
// sum XXH3-OF-THE-LINES-ABOVE
//
// allot-agent-store FORMAT
// STORE-ID MICROSECONDS
// sum XXH3-OF-THE-LINES-ABOVE
namespace allot::agent::runtime {
namespace {

constexpr std::string_view kSnapshotMagic = "allot-agent-data";
constexpr std::uint32_t kSnapshotFormat = 1;
constexpr std::string_view kStoreContactMagic = "allot-agent-store";
constexpr std::uint32_t kStoreContactFormat = 1;

std::string format_delta_line(const BudgetDelta& delta) {
  return std::format("budget {} {} {} {}\n", delta.name, delta.id, delta.generation,
                     to_json(*delta.budget));
}

std::string format_delta_line(const OverrideDelta& delta) {
  return std::format("override {} {} {}\n", delta.budget, absl::Base64Escape(delta.key),
                     to_json(*delta.limit_spec));
}

std::string format_checksum_line(std::string_view text) {
  return std::format("sum {:016x}\n", hash_bytes(text, 0));
}

void require_valid(bool condition) {
  if (!condition) throw std::runtime_error("it is corrupt");
}

std::string_view consume_until(std::string_view& text, char separator) {
  const std::string_view prefix = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(prefix.size() + 1, text.size()));
  return prefix;
}

template <class Number>
Number consume_number(std::string_view& line) {
  const std::string_view token = consume_until(line, ' ');
  Number number = 0;
  const auto [end, error] = std::from_chars(token.begin(), token.end(), number);
  require_valid(error == std::errc() && end == token.end());
  return number;
}

std::uint32_t consume_header(std::string_view& text, std::string_view token) {
  std::string_view line = consume_until(text, '\n');
  require_valid(consume_until(line, ' ') == token);
  return consume_number<std::uint32_t>(line);
}

// Validates the header and the checksum, and returns the lines between them.
std::string_view extract_verified_body(std::string_view text, std::string_view magic,
                                       std::uint32_t max_format) {
  const std::string_view checksummed_text = text.substr(0, text.rfind("\nsum ") + 1);
  std::string_view body = text;
  if (const auto format = consume_header(body, magic); format > max_format) {
    throw std::runtime_error(std::format(
        "a newer agent wrote it in format {}, and this one reads {}", format, max_format));
  }
  const std::string_view checksum_line = text.substr(checksummed_text.size());
  require_valid(checksum_line == format_checksum_line(checksummed_text));
  body.remove_suffix(checksum_line.size());
  return body;
}

CatalogDelta parse_delta_line(std::string_view line) {
  const std::string_view type = consume_until(line, ' ');
  const std::string name(consume_until(line, ' '));
  if (type == "budget") {
    return BudgetDelta{name, consume_number<BudgetId>(line), consume_number<Generation>(line),
                       std::make_shared<Budget>(parse_budget_json(name, line))};
  }
  std::string key;
  require_valid(type == "override" &&
                absl::Base64Unescape(std::string(consume_until(line, ' ')), &key));
  return OverrideDelta{name, std::move(key), parse_limit_spec_json(line)};
}

}  // namespace

std::string encode_catalog_snapshot(const CatalogSnapshot& snapshot) {
  std::string text =
      std::format("{} {}\nfleet {}\n", kSnapshotMagic, kSnapshotFormat, snapshot.fleet_size);
  for (const CatalogDelta& delta : snapshot.catalog) {
    text +=
        std::visit([](const auto& alternative) { return format_delta_line(alternative); }, delta);
  }
  text += format_checksum_line(text);
  return text;
}

CatalogSnapshot decode_catalog_snapshot(std::string_view text) {
  std::string_view body = extract_verified_body(text, kSnapshotMagic, kSnapshotFormat);
  CatalogSnapshot snapshot{.fleet_size = std::max(1U, consume_header(body, "fleet"))};
  while (!body.empty()) snapshot.catalog.push_back(parse_delta_line(consume_until(body, '\n')));
  return snapshot;
}

std::string encode_store_contact(const StoreContact& contact) {
  const std::string text =
      std::format("{} {}\n{:020} {:020}\n", kStoreContactMagic, kStoreContactFormat,
                  contact.store_id, contact.time.time_since_epoch().count());
  return text + format_checksum_line(text);
}

StoreContact decode_store_contact(std::string_view text) {
  std::string_view body = extract_verified_body(text, kStoreContactMagic, kStoreContactFormat);
  std::string_view line = consume_until(body, '\n');
  const StoreContact contact{consume_number<StoreId>(line),
                             WallTime(Duration(consume_number<std::int64_t>(line)))};
  require_valid(contact.time >= WallTime() && line.empty() && body.empty());
  return contact;
}

CatalogSnapshot load_bootstrap_catalog(const std::string& budgets_file, std::uint32_t fleet_size) {
  CatalogSnapshot snapshot{.fleet_size = fleet_size};
  for (const auto& [budget, overrides] : read_budgets_file(budgets_file)) {
    snapshot.catalog.emplace_back(
        BudgetDelta{.name = budget.name, .budget = std::make_shared<Budget>(budget)});
    for (const auto& [key, limit_spec] : overrides) {
      snapshot.catalog.emplace_back(OverrideDelta{budget.name, key, limit_spec});
    }
  }
  return snapshot;
}

}  // namespace allot::agent::runtime
