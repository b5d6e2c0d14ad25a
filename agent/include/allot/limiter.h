#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// Allot's agent inside your process. Text that is passed to a call need only outlive that call.
namespace allot {

// As the flags of allot-agent.
struct LimiterOptions {
  std::string coordinator = "http://127.0.0.1:7400";  // Or several, with commas.
  std::string name{};                                 // A label; empty for the host name.
  std::string token_file{};
  std::string ca_file{};
  // To start during an outage: a directory to remember budgets in, or else both of the others.
  std::string data_directory{};
  std::string budgets_file{};
  int expected_agents = 0;
};

// What is asked of one budget.
struct Spend {
  std::string_view budget{};
  std::string_view key{};
  std::int64_t cost = 1;
  std::string_view tier{};
  std::int64_t keep = 0;  // Pass only if the fleet has this many tokens left afterwards.
};

struct CheckOptions {
  bool peek = false;                        // Answer without spending.
  bool reserve = false;                     // Return a ticket, for settle().
  std::chrono::milliseconds wait{0};        // Wait this long for tokens, up to a minute.
  std::chrono::milliseconds hold{600'000};  // The ticket lapses after this long.
};

struct BudgetCost {
  std::string_view budget{};
  std::int64_t cost = 0;
};

// Whether a call could be carried out at all. One that could not has changed nothing.
struct CallStatus {
  enum class Code : std::uint8_t {
    kOk,
    kInvalid,      // An argument is out of range, or does not suit the budget.
    kNotFound,     // There is no such budget or ticket.
    kUnavailable,  // The limiter has no budgets yet, is overloaded, or is stopping.
  };
  Code code = Code::kOk;
  std::string message{};

  [[nodiscard]] bool ok() const { return code == Code::kOk; }
};

struct CheckResult {
  enum class Reason : std::uint8_t { kNone, kExhausted, kTooLarge, kOutage, kOverloaded };

  CallStatus status{};  // Unless it is ok, nothing was decided, and `allowed` is false.
  bool allowed = false;
  bool degraded = false;          // The budget's on_outage decided.
  bool shadow_denied = false;     // A shadow budget would have refused.
  Reason reason = Reason::kNone;  // Why it was refused.
  // Which Spend the rest is about: the refusal with the longest wait, or else the enforced
  // budget with least left. It is a shadow budget only if the check has no other.
  std::size_t index = 0;
  std::int64_t limit = 0;                                  // The whole fleet's,
  std::int64_t remaining = 0;                              // like this estimate.
  std::optional<std::chrono::milliseconds> retry_after{};  // If refused, and waiting can help.
  std::string ticket{};  // If allowed with `reserve`, or by a concurrency budget.
};

// Every call is thread-safe. Make one for the process; it does not survive fork().
class [[gnu::visibility("default")]] Limiter {
 public:
  // Runs exactly once: inside the call if the answer is at hand, and otherwise on a thread that
  // the limiter keeps for callbacks. It may call the limiter, but must not destroy it.
  using Callback = std::function<void(const CheckResult&)>;

  // One budget, key and tier, looked up once rather than at each check. It follows changes to the
  // budget, which need not exist yet. Cheap to copy; it must not be used after its limiter is gone.
  class Bucket {
   public:
    // As Limiter::check with no options.
    [[nodiscard]] CheckResult check(std::int64_t cost = 1) const;

   private:
    friend class Limiter;
    struct State;
    std::shared_ptr<State> state_;
    Bucket() = default;
  };

  // Connects in the background. Throws a std::exception if an option or a file cannot be used.
  explicit Limiter(const LimiterOptions& options = {});
  Limiter(const Limiter&) = delete;
  Limiter& operator=(const Limiter&) = delete;
  // Calls stop().
  ~Limiter();

  // Whether it can decide, after waiting at most `timeout` for that.
  [[nodiscard]] bool ready(std::chrono::milliseconds timeout = {});

  // Blocks while the coordinator is asked, or for `options.wait`.
  [[nodiscard]] CheckResult check(const Spend& spend, const CheckOptions& options = {});
  // Up to 16 budgets, all or nothing.
  [[nodiscard]] CheckResult check_all(std::span<const Spend> spends,
                                      const CheckOptions& options = {});
  // The same, without blocking.
  void check(const Spend& spend, const CheckOptions& options, Callback done);
  void check_all(std::span<const Spend> spends, const CheckOptions& options, Callback done);

  [[nodiscard]] Bucket bucket(std::string_view budget, std::string_view key = {},
                              std::string_view tier = {});

  // Sets the true cost of a ticket's only budget. Settling again changes nothing.
  CallStatus settle(std::string_view ticket, std::int64_t cost);
  // Budgets that are not named keep their estimate. A concurrency budget needs no cost.
  CallStatus settle_all(std::string_view ticket, std::span<const BudgetCost> costs = {});
  // Spends after the fact, into debt if need be. An `id` that was seen lately changes nothing.
  CallStatus charge(const Spend& spend, std::string_view id = {});

  // What allot-agent serves at /metrics.
  [[nodiscard]] std::string metrics();
  // Reads the token and CA files again. A bad one is logged, and changes nothing.
  void reload();
  // Answers every waiting check, finishes the callbacks and hands the leases back. Later calls are
  // kUnavailable. Not from a callback.
  void stop();

 private:
  class [[gnu::visibility("hidden")]] Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace allot
