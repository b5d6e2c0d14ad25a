#include <csignal>
#include <cstdlib>

#include "common/net/address.h"
#include "common/net/worker.h"
#include "common/process/clock.h"
#include "common/process/flags.h"
#include "common/process/log.h"
#include "common/process/metrics.h"
#include "common/process/program.h"
#include "common/process/random.h"
#include "common/process/text_file.h"
#include "common/process/token_file.h"
#include "tests/support/temp_dir.h"
#include "tests/unit/io/loop_thread.h"

namespace allot::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

TEST(TextFile, StripsByteOrderMarkAndReportsErrors) {
  TempDir directory;
  const std::string path = directory.write_file("f", "\xEF\xBB\xBFxyz");
  EXPECT_EQ(read_text_file(path, 6), "xyz");
  EXPECT_THAT(get_exception_message([&] { read_text_file(path, 5); }),
              HasSubstr(path + ": larger than 5"));
  EXPECT_THAT(get_exception_message([&] { read_text_file(directory.get_path("g"), 5); }),
              HasSubstr("g: No such file"));
  EXPECT_THAT(get_exception_message([&] { read_text_file(directory.get_path(), 5); }),
              HasSubstr("Is a directory"));
}

TEST(TokenFile, AcceptsOnlyCompleteLines) {
  TempDir directory;
  const TokenFile tokens(directory.write_file("t", "\xEF\xBB\xBF one \r\n\r\n\ttwo"));
  EXPECT_EQ(tokens.get_first_token(), "one");
  for (const char* good : {"one", "two"}) EXPECT_TRUE(tokens.is_valid_token(good));
  for (const char* bad : {"", "on", "onee", "One"}) EXPECT_FALSE(tokens.is_valid_token(bad));
}

TEST(TokenFile, FailedReloadKeepsOldTokens) {
  TempDir directory;
  TokenFile tokens(directory.write_file("t", "old"));
  directory.write_file("t", " \n");
  EXPECT_THAT(get_exception_message([&] { tokens.reload(); }), HasSubstr("contains no token"));
  directory.write_file("t", "secret\x01");
  EXPECT_THAT(get_exception_message([&] { tokens.reload(); }), Not(HasSubstr("secret")));
  EXPECT_TRUE(tokens.is_valid_token("old"));
  directory.write_file("t", "new");
  tokens.reload();
  EXPECT_TRUE(tokens.is_valid_token("new"));
  EXPECT_FALSE(tokens.is_valid_token("old"));
}

struct FlagsTest : testing::Test {
  ~FlagsTest() override {
    for (const char* flag : {"ALLOT_NAME", "ALLOT_THREADS", "ALLOT_NO_AUTH", "ALLOT_LISTEN"}) {
      unsetenv(flag);
    }
  }

  bool parse(std::vector<const char*> arguments) {
    Flags flags("program", "Does things.");
    flags.add_string_flag({"--name", "NAME", "a label"}, name);
    flags.add_integer_flag({"--threads", "N", "how many"}, threads, 1, 8);
    flags.add_bool_flag("--no-auth", "be open", no_auth);
    flags.add_repeated_flag({"--listen", "ADDR", "where"},
                            [&](auto& value) { listen.push_back(value); });
    arguments.insert(arguments.begin(), "program");
    return flags.parse(static_cast<int>(arguments.size()), arguments.data());
  }

  std::string name = "default";
  int threads = 1;
  bool no_auth = false;
  std::vector<std::string> listen;
};

TEST_F(FlagsTest, FlagsOverrideVariables) {
  setenv("ALLOT_THREADS", "nonsense", 1);
  setenv("ALLOT_LISTEN", "c", 1);
  EXPECT_TRUE(parse({"--threads=8", "--listen", "a", "--listen", "[::1]:2", "--no-auth"}));
  EXPECT_EQ(std::tie(name, threads, no_auth), std::tuple("default", 8, true));
  EXPECT_THAT(listen, ElementsAre("a", "[::1]:2"));
}

TEST_F(FlagsTest, ReadsVariables) {
  setenv("ALLOT_NAME", "a,b", 1);
  setenv("ALLOT_NO_AUTH", "true", 1);
  setenv("ALLOT_LISTEN", "a,b", 1);
  EXPECT_TRUE(parse({}));
  EXPECT_EQ(std::tie(name, no_auth), std::tuple("a,b", true));
  EXPECT_THAT(listen, ElementsAre("a", "b"));
}

TEST_F(FlagsTest, ErrorsNameTheirSource) {
  EXPECT_THAT(get_exception_message([&] { parse({"--threads", "9"}); }),
              HasSubstr("--threads: \"9\""));
  EXPECT_THAT(get_exception_message([&] { parse({"--log-level", "loud"}); }),
              HasSubstr("--log-level"));
  EXPECT_THAT(get_exception_message([&] { parse({"--name", "a", "--name", "b"}); }),
              HasSubstr("--name"));
  EXPECT_THAT(get_exception_message([&] { parse({"--listen", "a", "stray"}); }),
              HasSubstr("stray"));
  EXPECT_THAT(get_exception_message([&] { parse({"--name"}); }), HasSubstr("--name"));
  EXPECT_THAT(get_exception_message([&] { parse({"--other"}); }), HasSubstr("--other"));
  setenv("ALLOT_NO_AUTH", "maybe", 1);
  EXPECT_THAT(get_exception_message([&] { parse({}); }), HasSubstr("ALLOT_NO_AUTH: \"maybe\""));
}

TEST_F(FlagsTest, HelpAndVersionStopParsing) {
  testing::internal::CaptureStdout();
  EXPECT_FALSE(parse({"--help"}));
  EXPECT_FALSE(parse({"--version"}));
  EXPECT_THAT(testing::internal::GetCapturedStdout(), HasSubstr("(default: 1) [ALLOT_THREADS]"));
}

TEST(Process, ExceptionGivesExitCodeOne) {
  EXPECT_EQ(run_main([] { return 2; }), 2);
  EXPECT_EQ(run_main([]() -> int { throw std::runtime_error("expected"); }), 1);
}

TEST(Process, UntrustedTextIsEscapedAndTruncated) {
  EXPECT_EQ(quote_untrusted("a\n\"\xff"), R"("a\n\"\xff")");
  EXPECT_LT(quote_untrusted(std::string(9999, 'x')).size(), 300);
}

TEST(Process, RandomNumbersDiffer) { EXPECT_NE(get_secure_random(), get_secure_random()); }

TEST(Metrics, RendersPrometheusText) {
  const std::vector<MetricFamily> families{
      {"a_total", "As.", MetricType::kCounter, {{.labels = {{"budget", "x\"y"}}, .value = 3}}},
      {"b", "Bs.", MetricType::kGauge, {{.value = 0.5}}}};
  EXPECT_EQ(render_metrics(families),
            "# HELP a_total As.\n# TYPE a_total counter\na_total{budget=\"x\\\"y\"} 3\n"
            "# HELP b Bs.\n# TYPE b gauge\nb 0.5\n");
}

TEST(Address, ParsesAndDetectsLoopback) {
  for (const char* text :
       {"127.0.0.2:1", "[::1]:0", "[::ffff:127.0.0.1]:1", "LocalHost:65535", "unix:a:b"}) {
    EXPECT_EQ(net::Address::parse(text).to_string(), text);
    EXPECT_TRUE(net::Address::parse(text).is_loopback()) << text;
  }
  for (const char* text : {"0.0.0.0:1", "[::]:1", "127.0.0.1.example:1"}) {
    EXPECT_FALSE(net::Address::parse(text).is_loopback()) << text;
  }
  for (const char* text : {"", "80", ":80", "a:", "a:65536", "a:-1", "::1:80", "[a]:1", "unix:"}) {
    EXPECT_THAT(get_exception_message([&] { net::Address::parse(text); }),
                HasSubstr("not an address"))
        << text;
  }
}

TEST(Url, AcceptsOnlySchemeHostAndPort) {
  EXPECT_THAT(net::Url::parse_list("https://a/, http://[::1]:7400"),
              ElementsAre(net::Url{true, {"a", 443}}, net::Url{false, {"::1", 7400}}));
  for (const char* text : {"", "a:1", "ftp://a", "http://", "http://a:70000", "http://a/b"}) {
    EXPECT_THAT(get_exception_message([&] { net::Url::parse(text); }),
                HasSubstr("not a server's URL"))
        << text;
  }
  EXPECT_THAT(get_exception_message([] { net::Url::parse("http://u:secret@a"); }),
              testing::AllOf(HasSubstr("password"), Not(HasSubstr("secret"))));
}

TEST(Loop, TimerUsesLatestDeadline) {
  net::Loop loop;
  const Time deadline = now() + 5ms;
  net::Timer cancelled(loop, [] { FAIL(); });
  auto destroyed = std::make_unique<net::Timer>(loop, [] { FAIL(); });
  net::Timer rescheduled(loop, [&] { loop.stop(); });
  net::Timer first(loop, [&] {
    cancelled.cancel();
    destroyed.reset();
    rescheduled.set_deadline(deadline);
  });
  for (net::Timer* timer : {&first, &cancelled, destroyed.get(), &rescheduled})
    timer->set_deadline(now());
  loop.run();
  EXPECT_GE(now(), deadline);
  EXPECT_EQ(rescheduled.get_deadline(), kNever);
}

TEST(Loop, HandlesRepeatedSignal) {
  net::Loop loop;
  int count = 0;
  loop.on_signal(SIGHUP, [&] { ++count == 2 ? loop.stop() : void(std::raise(SIGHUP)); });
  std::raise(SIGHUP);
  loop.run();
  EXPECT_EQ(count, 2);
}

TEST(Worker, RunsJobsInOrderDespiteExceptions) {
  std::vector<int> done;
  {
    net::Worker worker;
    worker.post([&] { done.push_back(1); });
    worker.post([] { throw std::runtime_error("expected"); });
    worker.post([&] { done.push_back(2); });
  }
  EXPECT_THAT(done, ElementsAre(1, 2));
}

}  // namespace
}  // namespace allot::test
