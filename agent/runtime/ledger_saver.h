#pragma once

#include <functional>

#include "agent/runtime/ledger_file.h"
#include "common/net/worker.h"

namespace allot::agent::runtime {

// Saves the core's ledger twice a second on a worker thread, and restores the ledgers of earlier
// processes into it. Must be used on `loop`.
class LedgerSaver {
 public:
  // Calls its argument with exclusive access to the ledger.
  using LedgerAccessor = std::move_only_function<void(std::function_ref<void(Ledger&)>)>;

  LedgerSaver(net::Loop& loop, const std::filesystem::path& directory, Incarnation incarnation,
              LedgerAccessor with_ledger);

  // Saves every change, once the loop has stopped. Returns the error message, if it failed.
  std::optional<std::string> save_final(Ledger& ledger);

 private:
  void begin_save();
  // Runs on the worker thread.
  void save_changes(std::vector<LedgerRecord> changes);
  void finish_save(bool succeeded, std::vector<LedgerRecord> adopted);

  net::Loop& loop_;
  LedgerAccessor with_ledger_;
  LedgerFile file_;           // Used only by the worker thread.
  std::string logged_error_;  // Used only by the worker thread.
  net::Timer timer_;
  std::optional<net::Worker> worker_{std::in_place};
};

}  // namespace allot::agent::runtime
