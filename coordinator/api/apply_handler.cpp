#include "coordinator/api/apply_handler.h"

#include <spdlog/spdlog.h>

#include <format>
#include <ranges>

#include "common/base/strings.h"
#include "common/process/text_file.h"
#include "coordinator/api/json_responses.h"

namespace allot::coordinator::api {
namespace {

void check_override_count(const BudgetState& budget_state, const BudgetDiff& diff) {
  const std::size_t count =
      budget_state.overrides.size() + diff.new_override_count - diff.deleted_override_count;
  if (count <= kMaxOverrides) return;
  throw Problem(kCatalogFull, "budget {} would have more than {} overrides", diff.name,
                kMaxOverrides);
}

void check_limits(const Catalog& catalog, const std::vector<BudgetDiff>& diffs) {
  std::size_t budget_count = catalog.get_budgets().size();
  for (const BudgetDiff& diff : diffs) {
    if (!diff.before) ++budget_count;
    if (diff.after == nullptr) --budget_count;
    if (diff.before) check_override_count(*catalog.find(diff.name), diff);
  }
  if (budget_count <= kMaxBudgets) return;
  throw Problem(kCatalogFull, "there would be more than {} budgets", kMaxBudgets);
}

// Returns the generation of each budget that may lose usage. A scan result is valid while these are
// unchanged.
std::vector<Generation> list_generations_at_risk(const Catalog& catalog,
                                                 const std::vector<BudgetDiff>& diffs) {
  std::vector<Generation> generations;
  for (const BudgetDiff& diff : diffs) {
    if (diff.may_discard_usage) generations.push_back(catalog.find(diff.name)->get_generation());
  }
  return generations;
}

void require_no_discards(const DiscardReasons& discards) {
  constexpr std::size_t kMaxListed = 5;
  if (discards.empty()) return;
  const auto listed =
      discards | std::views::values | std::views::take(kMaxListed) | std::ranges::to<std::vector>();
  const std::size_t unlisted_count = discards.size() - listed.size();
  throw Problem(kForceRequired, "{}{}; add ?force=true to do it", join_strings(listed, "; "),
                unlisted_count == 0 ? "" : std::format("; and {} more budgets", unlisted_count));
}

void require_conclusive_scan(const ClusterUsageScan::Result& result) {
  const ShardSet missing_shards = ShardSet::make_full() - result.scanned_shards;
  if (!missing_shards || !result.discards.empty()) return;
  throw Problem(kUsageUnverified,
                "the file may discard recorded usage, and that of {} of the {} "
                "shards is not known now{}; try again, or add ?force=true",
                missing_shards.size(), kShardCount,
                result.peer_error.empty() ? "" : ": " + result.peer_error);
}

}  // namespace

// The state of one /v1/apply request, from its arrival to its reply.
struct ApplyHandler::Job {
  Job(RequestContext& context, std::shared_ptr<void> job_permit,
      std::weak_ptr<net::Worker> parse_worker)
      : dry_run(context.parameters.get_flag("dry_run")),
        prune(context.parameters.get_flag("prune")),
        force(context.parameters.get_flag("force")),
        from_coordinator(dry_run && context.request.get_header(kPartialResultHeader).count > 0),
        queries_peers(!from_coordinator && context.runtime.get_membership().has_value()),
        body(context.request.share_body()),
        peer_address(context.request.peer_ip),
        token(context.request.get_bearer_token()),
        query_executor(context.query_executor),
        permit(std::move(job_permit)),
        worker(std::move(parse_worker)),
        reply(context.exchange.defer()) {}
  // Freeing a large file would block the loop, so the worker does it.
  ~Job() {
    if (const auto live_worker = worker.lock()) {
      live_worker->post([text = std::move(body), file = std::move(definitions),
                         unused = std::move(diff_builder)] {});
    }
  }

  // Runs on the worker.
  void parse_file() {
    try {
      definitions = parse_budgets_file(strip_byte_order_mark(body.text), "body");
    } catch (const std::exception& error) {
      parse_error = error.what();
    }
    if (!queries_peers) body = {};
  }

  const bool dry_run;
  const bool prune;
  const bool force;
  const bool from_coordinator;  // The request belongs to a peer's ClusterUsageScan.
  const bool queries_peers;
  http::SharedBody body;
  std::string peer_address;
  std::string token;
  ClusterQueryExecutor& query_executor;
  std::shared_ptr<void> permit;
  std::weak_ptr<net::Worker> worker;
  std::vector<BudgetDefinition> definitions;
  std::optional<std::string> parse_error;
  std::unique_ptr<CatalogDiffBuilder> diff_builder;
  std::optional<std::uint64_t> compared_version;  // The catalog version that `diff_builder` read.
  int scan_count = 0;
  std::vector<Generation> scanned_generations;
  ClusterUsageScan::Result scan_result;
  http::DeferredReply reply;  // Last, so that an invalid parameter throws before defer().
};

// A job in the runtime's catalog queue. A job that needs a usage scan leaves the queue and is
// resubmitted afterwards, so that it blocks neither other catalog requests nor the scans of peers.
class ApplyHandler::FileCatalogRequest final : public CatalogRequest {
 public:
  FileCatalogRequest(ApplyHandler& handler, std::unique_ptr<Job> job)
      : handler_(handler), job_(std::move(job)) {}

  bool prepare_step(const Catalog& catalog, std::uint64_t version) override {
    if (job_->parse_error) return true;
    if (std::exchange(job_->compared_version, version) != version)
      job_->diff_builder = std::make_unique<CatalogDiffBuilder>(job_->definitions, job_->prune);
    return job_->diff_builder->advance(catalog);
  }

  std::vector<CatalogOperation> plan_operations(const Catalog& catalog) override {
    std::vector<CatalogOperation> operations;
    with_problem_response(job_->reply, [&] {
      validate_file(catalog);
      if (prepare_scan(catalog)) return handler_.start_scan(std::move(job_));
      operations = plan_file_operations(catalog);
    });
    return operations;
  }

  void handle_commit(const Catalog& /*catalog*/) override {
    spdlog::info("a file changed {} budgets, by {}", changed_count_,
                 format_client_name(job_->peer_address));
    send_json(job_->reply, response_body_);
  }

  void handle_failure(const Failure& failure) override {
    send_problem(job_->reply, kUnavailable, failure.format_message("the file", "applied"));
  }

 private:
  void validate_file(const Catalog& catalog) const {
    if (job_->parse_error) throw Problem(kInvalidFile, "{}", *job_->parse_error);
    check_limits(catalog, job_->diff_builder->get_diffs());
    if (job_->dry_run || job_->force) return;
    for (const BudgetDiff& diff : job_->diff_builder->get_diffs()) {
      if (diff.before && diff.after != nullptr) require_same_buckets(*diff.before, *diff.after);
    }
  }

  // Returns true if the job needs a new usage scan.
  bool prepare_scan(const Catalog& catalog) {
    constexpr int kMaxScansPerJob = 3;
    if (job_->force && !job_->dry_run) return false;
    auto at_risk = list_generations_at_risk(catalog, job_->diff_builder->get_diffs());
    if (!job_->from_coordinator && at_risk == job_->scanned_generations) return false;
    if (++job_->scan_count > kMaxScansPerJob)
      throw Problem(kUnavailable,
                    "the budgets kept changing while their usage was read; try again");
    job_->scanned_generations = std::move(at_risk);
    return true;
  }

  std::vector<CatalogOperation> plan_file_operations(const Catalog& catalog) {
    CatalogDiffBuilder& diff_builder = *job_->diff_builder;
    const DiscardReasons& discards = job_->scan_result.discards;
    if (!job_->force && !job_->scanned_generations.empty())
      require_conclusive_scan(job_->scan_result);
    if (!job_->dry_run) require_no_discards(discards);
    changed_count_ = diff_builder.get_diffs().size();
    response_body_ = serialize_catalog_diff(catalog, diff_builder, discards, !job_->dry_run);
    job_->compared_version.reset();
    std::vector<CatalogOperation> operations;
    if (!job_->dry_run) operations = diff_builder.take_operations();
    if (operations.empty()) send_json(job_->reply, response_body_);
    return operations;
  }

  ApplyHandler& handler_;
  std::unique_ptr<Job> job_;
  std::size_t changed_count_ = 0;
  std::string response_body_;
};

void ApplyHandler::handle_request(RequestContext& context, bool is_admin) {
  if (static_cast<std::size_t>(permit_.use_count()) > kMaxApplyJobs) {
    throw Problem(kOverloaded, "{} files are already being applied; try again", kMaxApplyJobs);
  }
  if (!is_admin && !read_only_permit_.expired()) {
    throw Problem(kOverloaded, "another dry run with a read token is in flight; try again");
  }
  const auto permit = std::make_shared<std::shared_ptr<void>>(permit_);
  if (!is_admin) read_only_permit_ = permit;
  worker_->post([this, job = std::make_unique<Job>(context, permit, worker_)]() mutable {
    job->parse_file();
    loop_.post(
        [this, parsed_job = std::move(job)]() mutable { submit_job(std::move(parsed_job)); });
  });
}

void ApplyHandler::submit_job(std::unique_ptr<Job> job) {
  runtime_.submit_request(std::make_unique<FileCatalogRequest>(*this, std::move(job)));
}

void ApplyHandler::start_scan(std::unique_ptr<Job> job) {
  const auto scan = scans_.emplace(scans_.end(), loop_, runtime_, job->query_executor,
                                   ClusterUsageScan::Request{*job->diff_builder, job->queries_peers,
                                                             job->prune, job->body, job->token});
  scan->start([this, scan, scanned_job = std::move(job)](ClusterUsageScan::Result result) mutable {
    scans_.erase(scan);
    if (scanned_job->from_coordinator)
      return send_json(scanned_job->reply, result.to_partial_result());
    scanned_job->scan_result = std::move(result);
    submit_job(std::move(scanned_job));
  });
}

}  // namespace allot::coordinator::api
