#include <gmock/gmock.h>

#include "common/budget/budgets_file.h"

namespace allot {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;
using testing::HasSubstr;
using testing::StartsWith;
using ErrorCases = std::vector<std::pair<std::string, std::string>>;

Budget parse_budget_fields(const std::string& fields) {
  return parse_budget_json("api", "{" + fields + "}");
}
std::vector<BudgetDefinition> load_budgets(const std::string& text) {
  return parse_budgets_file(text, "f");
}

std::string get_invalid_input_message(const std::function<void()>& action) {
  try {
    action();
  } catch (const InvalidInput& error) {
    EXPECT_TRUE(is_utf8(error.what()));
    return error.what();
  }
  return "accepted";
}

TEST(BudgetJson, FillsInDefaults) {
  EXPECT_EQ(to_json(parse_budget_fields(R"("limit": 5)")),
            R"({"name":"api","kind":"token_bucket","limit":5,"per":"1s","burst":5,)"
            R"("per_key":false,"max_keys":10000000,"enforcement":"leased","on_outage":"share",)"
            R"("shadow":false,"key_from":"client_ip"})");
  for (const char* strict :
       {R"("enforcement":"exact")", R"("kind":"sliding_log")", R"("kind":"concurrency")"}) {
    EXPECT_EQ(parse_budget_fields(R"("limit":1,)"s + strict).on_outage, OutagePolicy::kDeny)
        << strict;
  }
}

TEST(BudgetJson, RoundTrips) {
  for (const char* fields : {
           R"("limit":0,"burst":10,"shadow":true,"key_from":"header:X-User","enforcement":"local")",
           R"("limit":9,"kind":"fixed_window","per":"month","time_zone":"America/Port-au-Prince")",
           R"("limit":9,"kind":"concurrency","on_outage":"allow","max_keys":3)",
           R"("limit":9,"tiers":{"a":{"limit":1,"per":"2.5s","burst":3},"b":{"unlimited":true}})",
           R"("limit":9,"per_key":true,
              "envoy":{"domain":"é","descriptor":[{"key":"a","value":"b"},{"key":"c"}]})",
       }) {
    const Budget budget = parse_budget_fields(fields);
    EXPECT_NE(budget, parse_budget_fields(R"("limit":9)"));
    EXPECT_EQ(parse_budget_json("api", "\xEF\xBB\xBF" + to_json(budget)), budget) << fields;
  }
}

TEST(BudgetJson, AcceptsOnlyIntegers) {
  for (const char* text : {"1000", "1e3", "1000.0", "0.1E+4", "10000e-1"}) {
    EXPECT_EQ(parse_budget_fields(R"("limit":)"s + text).limit, Tokens(1000)) << text;
  }
  EXPECT_EQ(parse_budget_fields(R"("limit":1e15)").limit, kMaxTokens);
  for (const char* text : {"-1", "1.5", "true", R"("5")", "null", "[]", "1e999", "1e-999",
                           "1000000000000001", "999999999999999.99", "18446744073709551617"}) {
    EXPECT_THAT(get_invalid_input_message([&] { parse_budget_fields(R"("limit":)"s + text); }),
                HasSubstr("limit"))
        << text;
  }
}

TEST(BudgetJson, ReadsPeriods) {
  const auto parse_period = [](const std::string& text) {
    return parse_budget_fields(R"("limit":1,"per":")" + text + '"').period;
  };
  const std::vector<std::pair<std::string, Duration>> good{
      {"1ms", 1ms}, {"2.5s", 2500ms}, {"min", 1min},    {"15 Minutes", 15min},
      {"1H", 1h},   {"week", 168h},   {"0.1d", 144min}, {"366d", kMaxPeriod}};
  for (const auto& [text, length] : good)
    EXPECT_EQ(parse_period(text), (Period{length, false, text}));
  for (const char* bad : {"", "60", "0s", "-1s", "0.5ms", "367d", "1M", "1.2.3s", ".s", "month"}) {
    EXPECT_THAT(get_invalid_input_message([&] { parse_period(bad); }), StartsWith("per: ")) << bad;
  }
}

TEST(BudgetJson, ErrorNamesInvalidField) {
  const ErrorCases cases{
      {R"("brust":2)", "brust: unknown field"},
      {R"("limit":2)", R"("limit" is a duplicate)"},
      {R"("name":"other")", "name: "},
      {R"("kind":"leaky")", "kind: must be one of"},
      {R"("kind":"sliding_log","burst":1)", "burst: "},
      {R"("kind":"concurrency","per":"1s")", "per: "},
      {R"("time_zone":"UTC")", "time_zone: "},
      {R"("per_key":"true")", "per_key: "},
      {R"("max_keys":0)", "max_keys: "},
      {R"("key_from":"header:a b")", "key_from: "},
      {R"("overrides":{})", "overrides: unknown field"},
      {R"("tiers":{"pro":{}})", "tiers.pro: limit is required"},
      {R"("tiers":{"a b":{"limit":1}})", R"(tiers."a b": the name)"},
      {R"("tiers":{"pro":{"limit":1,"per":"month"}})", "tiers.pro.per: "},
      {R"("tiers":{"pro":{"limit":1,"unlimited":true}})", "tiers.pro.limit: "},
      {R"("envoy":{"domain":"d","descriptor":[]})", "envoy.descriptor: "},
      {R"("envoy":{"domain":"d","descriptor":[{"key":1}]})", "envoy.descriptor[0].key: "},
      {R"("tiers":)" + std::string(30'000, '['), "nested deeper"},
      {"\"per\":\"\xff\"", R"("per": not valid JSON)"},
      {"\"burst\":1}\0"s, "not valid JSON"},
  };
  for (const auto& error_case : cases) {
    EXPECT_THAT(
        get_invalid_input_message([&] { parse_budget_fields(R"("limit":1,)" + error_case.first); }),
        StartsWith(error_case.second));
  }
}

TEST(BudgetJson, AcceptsOnlyIanaZones) {
  for (const char* name : {"localtime", "/etc/localtime", "Europe/../UTC", "file:UTC", "Europe",
                           "Mars/Olympus", "right/UTC", "Fixed/UTC+01:00:00"}) {
    EXPECT_THAT(get_invalid_input_message([&] { load_time_zone(name); }), HasSubstr("IANA"))
        << name;
  }
}

TEST(BudgetJson, OverrideMustMatchBudgetKind) {
  const Budget window = parse_budget_fields(R"("limit":1,"per_key":true,"kind":"sliding_window")");
  EXPECT_EQ(parse_override_json(window, R"({"limit":7})").limit, Tokens(7));
  EXPECT_THAT(
      get_invalid_input_message([&] { parse_override_json(window, R"({"limit":7,"burst":8})"); }),
      StartsWith("burst: "));
  EXPECT_THAT(get_invalid_input_message([] {
                parse_override_json(parse_budget_fields(R"("limit":1)"), R"({"limit":7})");
              }),
              HasSubstr("per_key"));
}

TEST(BudgetJson, OnlyStoredOverrideHasSource) {
  for (const auto source :
       {OverrideSource::kUnknown, OverrideSource::kApi, OverrideSource::kFile}) {
    const LimitSpec limit_spec{.limit = Tokens(7), .source = source};
    EXPECT_EQ(parse_stored_limit_spec_json(to_stored_json(limit_spec)), limit_spec);
    EXPECT_EQ(to_json(limit_spec), R"({"limit":7})");
  }
  EXPECT_EQ(parse_stored_limit_spec_json(R"({"limit":7})").source, OverrideSource::kUnknown);
  EXPECT_THAT(
      get_invalid_input_message([] { parse_limit_spec_json(R"({"limit":7,"source":"file"})"); }),
      StartsWith("source: unknown field"));
}

TEST(BudgetJson, WritesChargeDeniedOnlyWhenFalse) {
  const std::string envoy = R"("limit":1,"envoy":{"domain":"d","descriptor":[{"key":"k"}])";
  EXPECT_THAT(to_json(parse_budget_fields(envoy + R"(,"charge_denied":true})")),
              testing::Not(HasSubstr("charge_denied")));
  EXPECT_THAT(to_json(parse_budget_fields(envoy + R"(,"charge_denied":false})")),
              HasSubstr(R"("charge_denied":false)"));
}

TEST(BudgetsFile, EquivalentEncodingsParseEqually) {
  const std::vector<BudgetDefinition> expected{
      {parse_budget_fields(R"("limit":1000,"per_key":true)"),
       {{"007", {Tokens(1)}}, {"true", {Tokens(2)}}, {"😀", {.unlimited = true}}}}};
  for (const char* text : {
           "budgets:\n  api:\n    limit: 1000\n    per_key: true\n    overrides:\n"
           "      007: {limit: 1}\n      true: {limit: 2}\n      😀: {unlimited: true}\n",
           "\xEF\xBB\xBF# Plans\r\n---\r\nbudgets:\r\n\r\n  api:\r\n    limit: 1_000 # a second\r\n"
           "    per_key: TRUE\r\n    overrides:\r\n      '007': &one {limit: 1}\r\n"
           "      true: {<<: *one, limit: 2}\r\n      😀:\r\n        unlimited: Yes\r\n---\r\n",
           "\xEF\xBB\xBF{\r\n\t\"budgets\": {\"api\":\t{\"limit\": 1e3, \"per_key\": true,\r\n"
           R"("overrides": {"007": {"limit": 1}, "true": {"limit": 2},)"
           R"("\ud83d\ude00": {"unlimited": true}}}}})",
       }) {
    EXPECT_EQ(load_budgets(text), expected) << text;
  }
}

TEST(BudgetsFile, AcceptsBareCarriageReturnsAndJsonComments) {
  const auto expected = load_budgets("budgets: {a: {limit: 1}}");
  EXPECT_EQ(load_budgets("budgets:\r  a:\r    limit: 1\r"), expected);
  EXPECT_EQ(load_budgets("{// Plans\n\"budgets\": {\"a\": {\"limit\": 1}}}"), expected);
}

TEST(BudgetsFile, AcceptsQuotedScalarsAndSpacesAroundAPeriod) {
  const std::vector<BudgetDefinition> expected{
      {parse_budget_fields(R"("limit":1000000,"burst":5,"per":"1h","per_key":true,"max_keys":9,
                "tiers":{"pro":{"limit":2000}})"),
       {{"k", {Tokens(3), Period{15min, false, "15 min"}}}}}};
  for (const char* text : {
           "budgets: {api: {limit: '1e+06', burst: ' 5 ', per: ' 1h ', per_key: 'true',"
           " max_keys: '9', tiers: {pro: {limit: '2_000'}},"
           " overrides: {k: {limit: '3', per: '15 min '}}}}",
           R"({"budgets": {"api": {"limit": "1000000", "burst": "5", "per": "\t1h\n",
               "per_key": true, "max_keys": "9", "tiers": {"pro": {"limit": "2000"}},
               "overrides": {"k": {"limit": "3", "per": " 15 min"}}}}})",
       }) {
    EXPECT_EQ(load_budgets(text), expected) << text;
  }
}

TEST(BudgetsFile, AcceptsAnUnquotedIntegerWithThreeDecimals) {
  EXPECT_EQ(load_budgets("budgets: {a: {limit: 100.000}}"),
            load_budgets("budgets: {a: {limit: 100}}"));
}

TEST(BudgetsFile, AcceptsATrailingKeyWithNoValue) {
  const std::string head = "budgets:\n  a:\n    limit: 1\n    per_key: true\n";
  for (const std::string key : {"overrides", "tiers", "envoy"})
    EXPECT_EQ(load_budgets(std::format("{}    {}:\n", head, key)), load_budgets(head)) << key;
}

TEST(BudgetsFile, ErrorNamesInvisibleCharacter) {
  EXPECT_THAT(get_invalid_input_message([] { load_budgets("budgets:\n\ta:\n\t\tlimit: 1\n"); }),
              HasSubstr("not tabs"));
  EXPECT_THAT(get_invalid_input_message(
                  [] { load_budgets("budgets:\n  a:\n    limit:\u00A01\n    per: 1s\n"); }),
              HasSubstr("line 3 has a no-break space"));
}

TEST(BudgetsFile, ErrorsGiveFileLineAndField) {
  const ErrorCases cases{
      {"", "f:1: the document must be an object with `budgets`"},
      {"budgets:\n  a:\n    limit: 1\n    per: soon\n", "f:4: budgets.a.per: "},
      {"budgets:\n  a:\n    limit: '1.5'\n", "f:3: budgets.a.limit: "},
      {"budgets:\n  a:\n    limit: ''\n", "f:3: budgets.a.limit: "},
      {"budgets:\n  a:\n    limit: '10.000'\n",
       "f:3: budgets.a.limit: 10.000 is ambiguous; write 10 or 10000"},
      {"budgets:\n  a:\n    limit: 1\n    per: ' '\n", "f:4: budgets.a.per: "},
      {"# Plans\nbudgets:\n", "f:2: budgets: is null"},
      {"budgets: ~", "f:1: budgets: is null"},
      {R"({"budgets": null})", "f:1: budgets: is null"},
      {"budgets:\n  a:\n    limit:\n\n  b: {limit: 1}\n", "f:3: budgets.a.limit: "},
      {"{\"budgets\": {\n\"a\": {\n\"limit\": -1\n}}}", "f:3: budgets.a.limit: "},
      {"budgets:\n  a: {limit: 1}\n  'a': {limit: 2}\n", R"(f:3: "a" is a duplicate)"},
      {"budgets:\n  a:\n    limit: 1\n    overrides:\n      k: {limit: 1}\n",
       "f:5: budgets.a.overrides.k: only a budget with per_key"},
      {"budgets:\n  null: {limit: 1}\n", "f:2: a key must be text"},
      {"budgets:\n  caf\xE9: {limit: 1}\n", R"(f:2: "caf\xe9" is not UTF-8)"},
      {"budgets: {}\n---\nbudgets: {}\n", "f:2: more follows"},
      {"{budgets: {}},", "f:1: more follows"},
      {"budgets: &a {b: *a}", "f:1: an alias"},
      {"budgets:\n\ta: {limit: 1}\n", "f:2: "},
  };
  for (const auto& error_case : cases) {
    EXPECT_THAT(get_invalid_input_message([&] { load_budgets(error_case.first); }),
                StartsWith(error_case.second));
  }
}

TEST(BudgetsFile, AliasExpansionIsBounded) {
  std::string bomb = "a: &a x\n";
  for (char name = 'b'; name < 'm'; ++name) {
    bomb += name + ": &"s + name + " [";
    for (int i = 0; i < 10; ++i) bomb += "*"s + static_cast<char>(name - 1) + ", ";
    bomb += "]\n";
  }
  EXPECT_THAT(get_invalid_input_message([&] { load_budgets(bomb); }), HasSubstr("too many values"));
}

TEST(BudgetsFile, ParsesManyOverrides) {
  std::string text = "budgets:\n api:\n  limit: 1\n  per_key: true\n  overrides:\n";
  for (int i = 0; i < 100'000; ++i) text += "   k" + std::to_string(i) + ": {limit: 2}\n";
  EXPECT_EQ(load_budgets(text).at(0).overrides.size(), 100'000);
}

}  // namespace
}  // namespace allot
