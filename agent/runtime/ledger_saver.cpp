#include "agent/runtime/ledger_saver.h"

#include "agent/runtime/file_io.h"
#include "common/process/clock.h"

namespace allot::agent::runtime {
namespace {

constexpr Duration kLedgerSaveInterval = std::chrono::milliseconds(500);

}  // namespace

LedgerSaver::LedgerSaver(net::Loop& loop, const std::filesystem::path& directory,
                         Incarnation incarnation, LedgerAccessor with_ledger)
    : loop_(loop),
      with_ledger_(std::move(with_ledger)),
      file_(directory, incarnation),
      timer_(loop, [this] { begin_save(); }) {
  timer_.set_deadline(now());
}

void LedgerSaver::begin_save() {
  with_ledger_([this](Ledger& ledger) {
    worker_->post(
        [this, changes = ledger.take_changes()]() mutable { save_changes(std::move(changes)); });
  });
}

void LedgerSaver::save_changes(std::vector<LedgerRecord> changes) {
  std::vector<LedgerRecord> adopted;
  const bool succeeded = try_save<std::system_error>("the unreported spending", logged_error_, [&] {
    file_.save_changes(std::move(changes));
    adopted = file_.adopt_orphans();
  });
  loop_.post([this, succeeded, records = std::move(adopted)]() mutable {
    finish_save(succeeded, std::move(records));
  });
}

void LedgerSaver::finish_save(bool succeeded, std::vector<LedgerRecord> adopted) {
  with_ledger_([&](Ledger& ledger) {
    if (succeeded) ledger.confirm_saved();
    ledger.restore(std::move(adopted));
    timer_.set_deadline(now() +
                        (succeeded && ledger.has_backlog() ? Duration() : kLedgerSaveInterval));
  });
}

std::optional<std::string> LedgerSaver::save_final(Ledger& ledger) {
  worker_.reset();
  std::vector<LedgerRecord> changes;
  while (ledger.has_changes()) changes.append_range(ledger.take_changes());
  try {
    file_.save_changes(std::move(changes));
    return std::nullopt;
  } catch (const std::system_error& error) {
    return error.what();
  }
}

}  // namespace allot::agent::runtime
