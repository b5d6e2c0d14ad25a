#include "agent/include/allot/limiter.h"

#include <absl/cleanup/cleanup.h>

#include <csignal>
#include <future>
#include <thread>

#include "agent/frontend/library/pending_callback_table.h"
#include "agent/frontend/library/requests.h"
#include "agent/frontend/shared/metrics_snapshot.h"
#include "agent/runtime/settings.h"
#include "common/process/clock.h"
#include "common/process/log.h"

namespace allot {
namespace {

using namespace agent;
using namespace agent::library;

// Callbacks have a separate loop, so that a slow one delays neither the link nor a blocked caller,
// which may itself be a callback.
constexpr std::size_t kLinkLoop = 0;
constexpr std::size_t kCallbackLoop = 1;

constexpr std::chrono::milliseconds kReadyPollInterval(1);

runtime::Options make_embedded_options(const LimiterOptions& limiter_options) {
  runtime::Options options = runtime::to_runtime_options(limiter_options);
  options.thread_count = kCallbackLoop + 1;
  options.has_external_threads = true;
  return options;
}

// Threads started while the guard exists inherit the mask, so the application receives all signals.
auto block_signals() {
  sigset_t all_signals;
  sigset_t previous_mask;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_BLOCK, &all_signals, &previous_mask);
  return absl::MakeCleanup(
      [previous_mask] { pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr); });
}

// Assigns each field, because an initializer list would first zero the whole struct.
CheckResult to_check_result(const FastPathResult& fast_result) {
  CheckResult result;
  result.allowed = true;
  result.limit = fast_result.limit.count();
  result.remaining = fast_result.remaining.count();
  return result;
}

}  // namespace

class Limiter::Impl {
 public:
  explicit Impl(const LimiterOptions& options) : runtime(make_embedded_options(options)) {}

  // Returns true with `result`, or suspends the check in `table`, which calls `make_callback`.
  bool decide_check(std::span<const Spend> spends, const CheckOptions& options, CheckResult& result,
                    PendingCallbackTable& table, auto make_callback) {
    CheckItemList items;
    const auto check = read_check(spends, options, items);
    if (!check) {
      result.status = check.error();
      return true;
    }
    const Time time = now();
    Decision decision;
    const bool is_decided =
        runtime.try_check(runtime.get_external_reader_index(), *check, time, decision) ||
        table.check_or_suspend(*check, time, decision, make_callback);
    if (is_decided) write_result(decision, runtime.get_signer(), result);
    return is_decided;
  }

  void stop() {
    std::call_once(stop_once_, [this] {
      runtime.get_loop_group().get_first_loop().post([this] { runtime.stop_waiting(); });
      async_checks.close();
      blocking_checks.close();
      runtime.get_loop_group().get_first_loop().post([this] { runtime.begin_shutdown(); });
      thread_.join();
    });
  }

  runtime::Runtime runtime;
  PendingCallbackTable blocking_checks{runtime, kLinkLoop};
  PendingCallbackTable async_checks{runtime, kCallbackLoop};

 private:
  void run_loops() {
    try {
      runtime.get_loop_group().run();
    } catch (const std::exception& error) {
      get_logger().error("the limiter has stopped: {}", error.what());
    }
    blocking_checks.fail_pending_checks();
    async_checks.fail_pending_checks();
  }

  std::once_flag stop_once_;
  std::thread thread_{[this] { run_loops(); }};
};

Limiter::Limiter(const LimiterOptions& options) {
  const auto restore_signals = block_signals();
  impl_ = std::make_unique<Impl>(options);
}

Limiter::~Limiter() { stop(); }

bool Limiter::ready(std::chrono::milliseconds timeout) {
  const Time start = now();
  while (!impl_->runtime.is_ready(impl_->runtime.get_external_reader_index())) {
    if (std::chrono::floor<std::chrono::milliseconds>(now() - start) >= timeout) return false;
    std::this_thread::sleep_for(kReadyPollInterval);
  }
  return true;
}

CheckResult Limiter::check(const Spend& spend, const CheckOptions& options) {
  return check_all({&spend, 1}, options);
}

CheckResult Limiter::check_all(std::span<const Spend> spends, const CheckOptions& options) {
  CheckResult result;
  std::future<CheckResult> future;
  const auto make_callback = [&] {
    const auto promise = std::make_shared<std::promise<CheckResult>>();
    future = promise->get_future();
    return [promise](const CheckResult& value) { promise->set_value(value); };
  };
  if (!impl_->decide_check(spends, options, result, impl_->blocking_checks, make_callback))
    result = future.get();
  return result;
}

void Limiter::check(const Spend& spend, const CheckOptions& options, Callback done) {
  check_all({&spend, 1}, options, std::move(done));
}

void Limiter::check_all(std::span<const Spend> spends, const CheckOptions& options, Callback done) {
  if (!done) throw std::invalid_argument("the callback of a check is empty");
  CheckResult result;
  const auto take_callback = [&] { return std::move(done); };
  if (impl_->decide_check(spends, options, result, impl_->async_checks, take_callback))
    done(result);
}

struct [[gnu::visibility("hidden")]] Limiter::Bucket::State {
  CheckResult check_by_name(std::int64_t cost) {
    CheckResult result = limiter.check({budget, key, cost, tier});
    if (result.allowed) runtime.refresh_handle({budget, key, tier}, handle);
    return result;
  }

  Limiter& limiter;
  runtime::Runtime& runtime;
  std::string budget;
  std::string key;
  std::string tier;
  runtime::SharedBucketHandle handle;
};

Limiter::Bucket Limiter::bucket(std::string_view budget, std::string_view key,
                                std::string_view tier) {
  Bucket bucket;
  bucket.state_ = std::make_shared<Bucket::State>(*this, impl_->runtime, std::string(budget),
                                                  std::string(key), std::string(tier));
  return bucket;
}

CheckResult Limiter::Bucket::check(std::int64_t cost) const {
  FastPathResult fast_result;
  const bool is_allowed =
      runtime::bounds::kCost.contains(cost) &&
      state_->runtime.try_spend(state_->handle, Tokens(cost), now(), fast_result);
  return is_allowed ? to_check_result(fast_result) : state_->check_by_name(cost);
}

CallStatus Limiter::settle(std::string_view ticket, std::int64_t cost) {
  const BudgetCost single_cost{.cost = cost};
  return settle_all(ticket, {&single_cost, 1});
}

CallStatus Limiter::settle_all(std::string_view ticket, std::span<const BudgetCost> costs) {
  const auto actual_costs = read_costs(costs);
  if (!actual_costs) return actual_costs.error();
  return to_call_status(impl_->runtime.settle(ticket, *actual_costs, now()));
}

CallStatus Limiter::charge(const Spend& spend, std::string_view id) {
  const auto item = read_charge(spend, id);
  return item ? to_call_status(impl_->runtime.charge(*item, id, now()), spend.budget)
              : item.error();
}

std::string Limiter::metrics() {
  runtime::Runtime& runtime = impl_->runtime;
  return runtime.with_read_lock(runtime.get_external_reader_index(), api::snapshot_metrics)();
}

void Limiter::reload() {
  runtime::Runtime& runtime = impl_->runtime;
  runtime.get_loop_group().get_first_loop().post([&runtime] { runtime.reload_credentials(); });
}

void Limiter::stop() { impl_->stop(); }

}  // namespace allot
