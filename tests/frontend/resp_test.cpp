#include <gmock/gmock.h>

#include <format>

#include "agent/frontend/resp/command_parser.h"
#include "tests/support/standalone_deployment.h"

namespace allot::test {
namespace {

using agent::resp::CommandParser;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::StartsWith;
using namespace std::string_literals;

std::string encode_resp_command(const StringList& arguments) {
  std::string bytes = std::format("*{}\r\n", arguments.size());
  for (const std::string& word : arguments)
    bytes += std::format("${}\r\n{}\r\n", word.size(), word);
  return bytes;
}

// Parses each prefix of `bytes`, and expects only the last byte to complete the command.
StringList parse_byte_by_byte(CommandParser& parser, const std::string& bytes) {
  for (std::size_t size = 1; size < bytes.size(); ++size) {
    EXPECT_EQ(parser.parse(bytes.substr(0, size)), CommandParser::Status::kNeedMore)
        << bytes << size;
  }
  const std::string with_next = bytes + "PING";
  EXPECT_EQ(parser.parse(with_next), CommandParser::Status::kComplete) << bytes;
  EXPECT_EQ(parser.get_command_size(), bytes.size());
  return {parser.get_arguments().begin(), parser.get_arguments().end()};
}

TEST(RespParser, ParsesFragmentedArraysAndInlineCommands) {
  CommandParser parser;
  const StringList binary_arguments{"CHECK", "", "a\r\n\0\xff b"s};
  EXPECT_EQ(parse_byte_by_byte(parser, encode_resp_command(binary_arguments)), binary_arguments);
  EXPECT_EQ(parse_byte_by_byte(parser, " CHECK\t''  \"a\\r\\n\\x00\\xFf b\" \r\n"),
            binary_arguments);
  EXPECT_THAT(parse_byte_by_byte(parser, "\xEF\xBB\xBFping o'neil 'it\\'s \\n'\n"),
              ElementsAre("ping", "o'neil", "it's \\n"));
  EXPECT_THAT(parse_byte_by_byte(parser, "*0\r\n"), ElementsAre());
  EXPECT_THAT(parse_byte_by_byte(parser, "\r\n"), ElementsAre());
  EXPECT_EQ(parse_byte_by_byte(parser, encode_resp_command(StringList(20, "x"))),
            StringList(agent::resp::kMaxStoredArguments, "x"));
}

TEST(RespParser, RejectsMalformedAndOversizedCommands) {
  for (const auto& [bytes, expected_error] : std::vector<std::pair<std::string, std::string>>{
           {"*x", "length"},
           {"*-1\r\n", "length"},
           {"*1\n", "length"},
           {"*1\r\n$" + std::string(30, '9'), "length"},
           {"*1\r\n:1\r\n", "'$'"},
           {"*1\r\n$1\r\nabc", "CRLF"},
           {"*1025\r\n", "at most"},
           {"*1\r\n$131072\r\n", "at most"},
           {std::string(128 << 10, 'a'), "at most"},
           {"a \"b\\\"\n", "quotes"},
           {"a 'b'c\n", "quotes"}}) {
    CommandParser parser;
    EXPECT_EQ(parser.parse(bytes), CommandParser::Status::kFailed) << bytes.substr(0, 40);
    EXPECT_THAT(std::string(parser.get_error()), HasSubstr(expected_error));
  }
}

class RespTest : public testing::Test {
 protected:
  AgentServer& start_agent(StringList flags = {}) {
    flags.insert(flags.end(), {"--resp-listen", std::format("127.0.0.1:{}", port)});
    fleet.put_budget("b", {{"limit", 2}, {"per", "7d"}, {"per_key", true}});
    return fleet.add_agent(std::move(flags));
  }

  [[nodiscard]] RawClient connect() const {
    return RawClient({.host = "127.0.0.1", .port = static_cast<std::uint16_t>(port)});
  }

  [[nodiscard]] std::string send_commands(const std::string& bytes) const {
    RawClient client = connect();
    client.send_bytes(bytes);
    client.shutdown_write();
    return client.read_to_end();
  }

  [[nodiscard]] std::string run_redis_cli(StringList arguments) const {
    arguments.insert(arguments.begin(),
                     {"redis-cli", "-p", std::to_string(port), "--no-auth-warning"});
    return run_command(std::move(arguments)).output;
  }

  int port = allocate_port();
  StandaloneDeployment fleet{0};
};

TEST_F(RespTest, RedisCliSharesBudgetWithHttp) {
  const AgentServer& agent = start_agent();
  EXPECT_EQ(run_redis_cli({"check", "b", "a key"}), "1\n1\n0\n");
  EXPECT_EQ(agent.check("budget=b&key=a+key").status, 200);
  EXPECT_THAT(run_redis_cli({"-3", "CHECK", "b", "a key"}), MatchesRegex("0\n0\n30[0-9]{7}\n"));
  EXPECT_THAT(run_redis_cli({"CHECK", "b", "other", "3"}), MatchesRegex("0\n.\n-1\n"));
  EXPECT_EQ(agent.read_metric("allot_decisions_total", R"(result="allowed")"), 2);
  EXPECT_EQ(run_redis_cli({"ping"}), "PONG\n");
  EXPECT_THAT(run_redis_cli({"INFO"}), HasSubstr("loading:0"));
  EXPECT_THAT(run_redis_cli({"HELLO", "2"}), HasSubstr("proto\n2\n"));
  EXPECT_THAT(run_redis_cli({"-3", "HELLO"}), HasSubstr("proto 3"));
}

TEST_F(RespTest, PipelinedRepliesStayOrdered) {
  start_agent({"--threads", "2"});
  std::string commands;
  std::string expected;
  for (int n = 0; n < 600; ++n) {
    const std::string key = std::to_string(n);
    commands += encode_resp_command({"CHECK", "b", key, "2"}) + "PING " + key + "\n";
    expected += std::format("*3\r\n:1\r\n:0\r\n:0\r\n${}\r\n{}\r\n", key.size(), key);
  }
  EXPECT_EQ(send_commands(commands + "QUIT\r\nPING\r\n"), expected + "+OK\r\n");
}

TEST_F(RespTest, InvalidCommandReturnsOneErrorLineAndSpendsNothing) {
  start_agent();
  fleet.put_budget("jobs", {{"kind", "concurrency"}, {"limit", 1}});
  for (const auto& [arguments, error] : std::vector<std::pair<StringList, std::string>>{
           {{"CHECK", "jobs"}, "ERR a concurrency budget"},
           {{"CLIENT", "SETINFO", "LIB-NAME", "x"}, "ERR unknown command 'CLIENT'"},
           {{"x\r\n+OK\xff"}, R"(ERR unknown command 'x\x0d\x0a+OK\xff')"},
           {{"CHECK", "no\r\n:1"}, R"(ERR there is no budget 'no\x0d\x0a:1')"},
           {{"CHECK"}, "ERR wrong number of arguments"},
           {{"CHECK", "b", "k", "1", "1"}, "ERR wrong number of arguments"},
           {{"CHECK", "b"}, "ERR 'key' is required"},
           {{"CHECK", "b", std::string(513, 'k')}, "ERR 'key' must"},
           {{"CHECK", "b", "k", "0"}, "ERR 'cost' must"},
           {{"CHECK", "b", "k", "1.5"}, "ERR 'cost' must"},
           {{"CHECK", "b", "k", "99999999999999999999"}, "ERR 'cost' must"},
           {{"HELLO", "4"}, "NOPROTO"},
           {{"HELLO", "3", "AUTH", "x"}, "ERR use HELLO"}}) {
    const std::string reply = send_commands(encode_resp_command(arguments) + "PING\r\n");
    EXPECT_THAT(reply, StartsWith("-" + error));
    EXPECT_THAT(reply, MatchesRegex("[ -~]*\r\n\\+PONG\r\n"));
  }
  EXPECT_EQ(send_commands("PING\n*1\r\n!\r\nCHECK b k\n"),
            "+PONG\r\n-ERR Protocol error: expected '$'\r\n");
  EXPECT_THAT(send_commands("POST / HTTP/1.1\r\n\r\nCHECK b k\n"), MatchesRegex("-[ -~]*HTTP\r\n"));
  EXPECT_EQ(run_redis_cli({"CHECK", "b", "k", "2.0"}), "1\n0\n0\n");
  EXPECT_EQ(fleet.count_allowed_checks(1, "budget=jobs"), 1);
}

TEST_F(RespTest, AuthRequiresCurrentToken) {
  AgentServer& agent =
      start_agent({"--client-token-file", fleet.directory.write_file("tokens", "old-secret\n")});
  EXPECT_THAT(send_commands("CHECK b k\nHELLO 3\nAUTH wrong\nHELLO 3 AUTH default wrong\nINFO\n"),
              MatchesRegex("(-NOAUTH[ -~]*\r\n){2}(-WRONGPASS[ -~]*\r\n){2}-NOAUTH[ -~]*\r\n"));
  EXPECT_EQ(run_redis_cli({"-a", "old-secret", "CHECK", "b", "k"}), "1\n1\n0\n");
  EXPECT_THAT(send_commands("hello 3 setname me auth default old-secret\nPING\n"),
              MatchesRegex("%7\r\n.*PONG\r\n"));

  RawClient open_client = connect();
  open_client.send_bytes("AUTH old-secret\nCHECK b k\n");
  agent.token = "old-secret";
  ASSERT_TRUE(agent.wait_for_metric("allot_decisions_total", 2));
  fleet.directory.write_file("tokens", "new-secret\n");
  agent.get_process().send_signal(SIGHUP);
  ASSERT_TRUE(agent.wait_for_log("finished reloading"));
  open_client.send_bytes("PING\nAUTH default new-secret\nPING\nQUIT\n");
  EXPECT_THAT(open_client.read_to_end(), MatchesRegex(".OK.*-NOAUTH.*OK\r\n.PONG\r\n.OK\r\n"));
  EXPECT_THAT(agent.read_log(), testing::Not(HasSubstr("secret")));
}

TEST_F(RespTest, ShutdownAnswersAcceptedCommands) {
  AgentServer& agent = start_agent();
  RawClient client = connect();
  client.send_bytes("CHECK b first\n");
  ASSERT_TRUE(agent.wait_for_metric("allot_decisions_total", 1));
  client.send_bytes("CHECK b second\n");
  agent.get_process().send_signal(SIGTERM);
  EXPECT_THAT(client.read_to_end(), MatchesRegex("(\\*3\r\n:1\r\n:[0-9]\r\n:0\r\n){2}"));
  EXPECT_EQ(agent.get_process().wait_for_exit(), 0);
}

}  // namespace
}  // namespace allot::test
