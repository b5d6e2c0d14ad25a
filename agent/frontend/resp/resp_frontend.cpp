#include "agent/frontend/resp/resp_frontend.h"

#include <algorithm>
#include <format>

#include "agent/frontend/resp/command_parser.h"
#include "agent/frontend/shared/decision_format.h"
#include "agent/frontend/shared/field_constraint.h"
#include "agent/frontend/shared/fixed_string.h"
#include "common/process/program.h"

namespace allot::agent::resp {
namespace {

using net::NextAction;

constexpr std::size_t kMaxEchoedBytes = 128;
constexpr std::string_view kNoAuthError = "NOAUTH send a client token first, with AUTH";
constexpr std::string_view kTicketUnsupportedError =
    "ERR a concurrency budget needs a ticket, which CHECK cannot return; use /v1/check";

void write_number(std::string_view prefix, std::int64_t number, std::string& out) {
  FixedString<24> line;
  out += (line << prefix << number << "\r\n").get_view();
}

std::int64_t get_retry_after_ms(const Decision& decision, const ItemDecision& item) {
  if (decision.allowed) return 0;
  return item.retry_after == kForever ? -1 : runtime::ceil_milliseconds(item.retry_after);
}

// `text` starts with a code such as ERR, and may contain any bytes. They are escaped to ASCII,
// because some clients decode an error as UTF-8 and drop the connection if it is not.
void write_error(std::string_view text, std::string& out) {
  out += '-';
  for (const char byte : text) {
    if (byte >= ' ' && byte <= '~') {
      out += byte;
    } else {
      std::format_to(std::back_inserter(out), "\\x{:02x}", static_cast<unsigned char>(byte));
    }
  }
  out += "\r\n";
}

void send_error(std::string_view text, net::ReplyQueue& replies) {
  replies.append([&](std::string& out) { write_error(text, out); });
}

void write_bulk_string(std::string_view text, std::string& out) {
  write_number("$", std::ssize(text), out);
  out.append(text).append("\r\n");
}

void write_decision(runtime::Runtime& runtime, const Decision& decision, std::string& out) {
  // There is a ticket only if the budget was created or changed after is_concurrency_budget().
  if (runtime.release_permits(decision)) return write_error(kTicketUnsupportedError, out);
  if (decision.error != CheckError::kNone) {
    write_error("ERR " + runtime::format_check_error(decision.error, decision.failed_budget_name),
                out);
    return;
  }
  const ItemDecision& item = decision.items[decision.primary_item_index];
  FixedString<64> reply;
  reply << "*3\r\n:" << (decision.allowed ? "1" : "0") << "\r\n:" << item.remaining.count()
        << "\r\n:" << get_retry_after_ms(decision, item) << "\r\n";
  out += reply.get_view();
}

void write_hello(int version, std::string& out) {
  const auto write_all = [&](std::initializer_list<std::string_view> texts) {
    for (const std::string_view text : texts) write_bulk_string(text, out);
  };
  out += version == 3 ? "%7\r\n" : "*14\r\n";
  write_all({"server", "allot", "version", allot::get_release_version(), "proto"});
  write_number(":", version, out);
  write_all({"id"});
  write_number(":", 0, out);
  write_all({"mode", "standalone", "role", "master", "modules"});
  out += "*0\r\n";
}

// ioredis sends nothing more until it has seen loading:0.
void write_info(std::string& out) {
  write_bulk_string(std::format("# Server\r\nallot_version:{}\r\nredis_mode:standalone\r\n\r\n"
                                "# Persistence\r\nloading:0\r\n",
                                get_release_version()),
                    out);
}

// A cost that is not an integer becomes 0, which fails validation.
CheckItem parse_check_item(CommandArguments arguments) {
  CheckItem item{.budget = arguments[0]};
  if (arguments.size() > 1) item.key = arguments[1];
  if (arguments.size() > 2) item.cost = Tokens(runtime::parse_integer(arguments[2]).value_or(0));
  return item;
}

bool matches_keyword(std::string_view argument, std::string_view upper_case) {
  return std::ranges::equal(argument, upper_case, {}, [](char byte) {
    return byte >= 'a' && byte <= 'z' ? static_cast<char>(byte - 'a' + 'A') : byte;
  });
}

void send_raw_reply(std::string_view reply, net::ReplyQueue& replies) {
  replies.append([&](std::string& out) { out += reply; });
}

std::string_view format_reject_reason(net::RejectReason reason) {
  if (reason == net::RejectReason::kRequestTimeout)
    return "ERR the command took too long to arrive";
  if (reason == net::RejectReason::kOutOfMemory) return "ERR too many large commands at once";
  return "ERR max number of clients reached";
}

// One client's connection.
class RespSession final : public net::Protocol {
 public:
  RespSession(runtime::Runtime& runtime, const runtime::FrontendListeners& listeners,
              PendingCheckTable& pending_checks)
      : runtime_(runtime), listeners_(listeners), pending_checks_(pending_checks) {}

  net::ConsumeResult consume(const net::Input& input, net::ReplyQueue& replies) override {
    const CommandParser::Status status = parser_.parse(input.bytes);
    if (status == CommandParser::Status::kNeedMore) return {.action = NextAction::kNeedMore};
    if (status == CommandParser::Status::kFailed) {
      send_error(std::format("ERR Protocol error: {}", parser_.get_error()), replies);
      return {.action = NextAction::kClose};
    }
    const CommandArguments arguments = parser_.get_arguments();
    if (!arguments.empty())
      execute_command(arguments.front(), {arguments.subspan(1), input.now, replies});
    return {parser_.get_command_size(), next_action_};
  }

  void reject(net::RejectReason reason, net::ReplyQueue& replies) override {
    send_error(format_reject_reason(reason), replies);
  }

 private:
  struct CommandContext {
    CommandArguments arguments;
    Time now;
    net::ReplyQueue& replies;
  };
  struct CommandSpec {
    std::string_view name;
    void (RespSession::*handler)(const CommandContext&);
    std::size_t min_arguments = 0;
    std::size_t max_arguments = kMaxStoredArguments;
    bool needs_token = false;
  };

  static const CommandSpec* find_command(std::string_view name) {
    static constexpr std::array<CommandSpec, 8> kCommands{{
        {"CHECK", &RespSession::handle_check, 1, 3, true},
        {"PING", &RespSession::handle_ping, 0, 1, true},
        {"INFO", &RespSession::handle_info, 0, kMaxStoredArguments, true},
        {"AUTH", &RespSession::handle_auth, 1, 2},
        {"HELLO", &RespSession::handle_hello, 0, 6},
        {"QUIT", &RespSession::handle_quit},
        {"POST", &RespSession::reject_http},
        {"HOST:", &RespSession::reject_http},
    }};
    const auto* found = std::ranges::find_if(kCommands, [&](const CommandSpec& candidate) {
      return matches_keyword(name, candidate.name);
    });
    return found == kCommands.end() ? nullptr : found;
  }

  void execute_command(std::string_view name, const CommandContext& context) {
    const CommandSpec* command = find_command(name);
    if (command == nullptr) {
      send_error(std::format("ERR unknown command '{}'", name.substr(0, kMaxEchoedBytes)),
                 context.replies);
    } else if (context.arguments.size() < command->min_arguments ||
               context.arguments.size() > command->max_arguments) {
      send_error(std::format("ERR wrong number of arguments for '{}' command", name),
                 context.replies);
    } else if (command->needs_token && !is_authorized()) {
      send_error(kNoAuthError, context.replies);
    } else {
      (this->*command->handler)(context);
    }
  }

  // CHECK budget [key [cost]]
  void handle_check(const CommandContext& context) {
    const CheckItem item = parse_check_item(context.arguments);
    if (const auto* constraint = runtime::find_violated_constraint(item))
      return send_error("ERR " + constraint->format_error(), context.replies);
    if (is_concurrency_budget(item.budget))
      return send_error(kTicketUnsupportedError, context.replies);
    const Decision* decision =
        pending_checks_.submit_check({.items = {&item, 1}}, context.now, [&](RequestId request_id) {
          net::ReplySlot reply = context.replies.defer();
          reply.on_hang_up(net::HangUp::kClosed, [table = &pending_checks_, request_id] {
            table->cancel_request(request_id);
          });
          return reply;
        });
    if (decision != nullptr)
      context.replies.append([&](std::string& out) { write_decision(runtime_, *decision, out); });
  }

  bool is_concurrency_budget(std::string_view budget) {
    return runtime_.with_read_lock(pending_checks_.get_reader_index(), [&](const Agent& core) {
      const auto& budget_state = core.get_catalog().find(budget);
      return budget_state && budget_state->budget->kind == Kind::kConcurrency;
    });
  }

  void handle_ping(const CommandContext& context) {
    if (context.arguments.empty()) {
      send_raw_reply("+PONG\r\n", context.replies);
    } else {
      context.replies.append(
          [&](std::string& out) { write_bulk_string(context.arguments[0], out); });
    }
  }

  void handle_info(const CommandContext& context) { context.replies.append(write_info); }

  void handle_auth(const CommandContext& context) {
    if (authenticate(context.arguments.back(), context.replies))
      send_raw_reply("+OK\r\n", context.replies);
  }

  // HELLO [version [AUTH user token] [SETNAME name]]
  void handle_hello(const CommandContext& context) {
    const CommandArguments arguments = context.arguments;
    if (!arguments.empty() && arguments[0] != "2" && arguments[0] != "3") {
      send_error("NOPROTO unsupported protocol version", context.replies);
    } else if (arguments.empty() || apply_hello_options(arguments.subspan(1), context.replies)) {
      if (!is_authorized()) return send_error(kNoAuthError, context.replies);
      if (!arguments.empty()) protocol_version_ = arguments[0] == "3" ? 3 : 2;
      context.replies.append([&](std::string& out) { write_hello(protocol_version_, out); });
    }
  }

  bool apply_hello_options(CommandArguments options, net::ReplyQueue& replies) {
    std::optional<std::string_view> token;
    while (!options.empty()) {
      const bool is_auth = options.size() >= 3 && matches_keyword(options[0], "AUTH");
      const bool is_name = options.size() >= 2 && matches_keyword(options[0], "SETNAME");
      if (!is_auth && !is_name) {
        send_error("ERR use HELLO [2|3 [AUTH user token] [SETNAME name]]", replies);
        return false;
      }
      if (is_auth) token = options[2];
      options = options.subspan(is_auth ? 3 : 2);
    }
    return !token || authenticate(*token, replies);
  }

  void handle_quit(const CommandContext& context) {
    send_raw_reply("+OK\r\n", context.replies);
    next_action_ = NextAction::kClose;
  }

  // Closes the connection, or else the lines of an HTTP request's body would run as commands.
  void reject_http(const CommandContext& context) {
    send_error("ERR unknown command: this address speaks RESP, not HTTP", context.replies);
    next_action_ = NextAction::kClose;
  }

  bool authenticate(std::string_view token, net::ReplyQueue& replies) {
    if (!listeners_.accepts_token(token)) {
      send_error("WRONGPASS that is not a client token", replies);
      return false;
    }
    if (listeners_.needs_token()) token_ = token;
    accepted_token_version_.reset();
    return true;
  }

  // A reload may revoke the token of an open connection.
  bool is_authorized() {
    const std::uint64_t version = listeners_.get_token_version();
    if (accepted_token_version_ != version && listeners_.accepts_token(token_))
      accepted_token_version_ = version;
    return accepted_token_version_ == version;
  }

  runtime::Runtime& runtime_;
  const runtime::FrontendListeners& listeners_;
  PendingCheckTable& pending_checks_;
  CommandParser parser_;
  NextAction next_action_ = NextAction::kContinue;
  int protocol_version_ = 2;
  std::string token_;
  std::optional<std::uint64_t> accepted_token_version_;
};

}  // namespace

RespFrontend::RespFrontend(runtime::Runtime& runtime, const runtime::FrontendListeners& listeners)
    : runtime_(runtime), listeners_(listeners) {
  for (std::size_t i = 0; i < runtime.get_loop_group().get_loops().size(); ++i) {
    pending_checks_.emplace_back(
        runtime, i, [&runtime](net::ReplySlot& reply, const Decision& decision) {
          reply.complete([&](std::string& out) { write_decision(runtime, decision, out); });
        });
  }
}

net::ProtocolFactory RespFrontend::make_protocol_factory() {
  return [this](const net::PeerInfo& peer) {
    return std::make_unique<RespSession>(runtime_, listeners_, pending_checks_[peer.loop_index]);
  };
}

}  // namespace allot::agent::resp
