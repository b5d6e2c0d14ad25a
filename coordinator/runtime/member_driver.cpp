#include "coordinator/runtime/member_driver.h"

#include <spdlog/spdlog.h>

#include "common/process/clock.h"

namespace allot::coordinator {
namespace {

// Short enough for many attempts within kMemberSessionTtl.
constexpr Duration kRenewRetryDelay = std::chrono::milliseconds(100);

struct JobExecutor {
  void operator()(const AssignmentUpdate& assignment) const { store.write_assignment(assignment); }
  void operator()(const CatalogUpdate& update) const { store.commit(update); }
  void operator()(Member::ReadAgents read) const {
    result.agents = store.read_agents(read.session_id);
  }
  void operator()(Member::ReadShard read) const {
    store.read_shard(read.shard, [&](const BucketId& bucket, const BucketRecord& record) {
      result.bucket_records.emplace_back(bucket, record);
    });
  }

  ClusterStore& store;
  Member::JobResult& result;
};

void log_outstanding_leases(const AssignmentUpdate& assignment) {
  if (!assignment.released || !to_handover_state(*assignment.released).has_leases) return;
  spdlog::warn("handing over {} shards with leases still out", assignment.released->shards.size());
}

Member::JobResult execute_job(ClusterStore& store, const Member::Job& job) {
  using enum WriteResult::Kind;
  try {
    Member::JobResult result;
    std::visit(JobExecutor{store, result}, job);
    return result;
  } catch (const StoreConflict&) {
    return {{kConflict}};
  } catch (const StoreOutcomeUnknown& error) {
    return {{kUnknown, error.what()}};
  } catch (const std::exception& error) {
    return {{kFailed, error.what()}};
  }
}

}  // namespace

auto MemberDriver::make_loop_poster() {
  return [&loop = loop_, weak_token = std::weak_ptr(lifetime_token_)](net::Task task) {
    loop.post([weak_token, posted_task = std::move(task)]() mutable {
      if (!weak_token.expired()) posted_task();
    });
  };
}

MemberDriver::MemberDriver(net::Loop& loop, Workers workers, std::shared_ptr<ClusterStore> store,
                           Coordinator& core, CatalogLogIndex log_index,
                           std::function<Time()> schedule_iteration)
    : loop_(loop),
      workers_(workers),
      store_(std::move(store)),
      schedule_iteration_(std::move(schedule_iteration)),
      member_(core, store_->get_session_id(), log_index),
      renewal_timer_(loop, [this] { renew_session(); }),
      last_renewal_time_(allot::now()) {
  store_->watch_cluster([this, post = make_loop_poster()](ClusterEvent event) {
    post([this, received = std::move(event)]() mutable {
      member_.handle_event(std::move(received), schedule_iteration_());
    });
  });
  renew_session();
}

void MemberDriver::start_next_job(Time now) {
  std::optional<Member::Job> next = member_.poll_job(now);
  if (!next) return;
  if (const auto* assignment = std::get_if<AssignmentUpdate>(&*next))
    log_outstanding_leases(*assignment);
  const bool is_write = std::holds_alternative<AssignmentUpdate>(*next) ||
                        std::holds_alternative<CatalogUpdate>(*next);
  (is_write ? workers_.writer : workers_.reader)
      .post([this, post = make_loop_poster(), store = store_, job = std::move(*next)] {
        post([this, result = execute_job(*store, job)]() mutable {
          if (!result.write_result.error_message.empty())
            spdlog::warn("{}", result.write_result.error_message);
          member_.complete_job(std::move(result), schedule_iteration_());
        });
      });
}

// The loop starts each renewal, so a coordinator whose loop hangs loses its shards.
void MemberDriver::renew_session() {
  workers_.renewer.post([this, post = make_loop_poster(), store = store_] {
    const Time started_at = allot::now();
    try {
      post([this, started_at, is_live = store->renew_session()] {
        handle_renewal_result(started_at, is_live, "");
      });
    } catch (const std::exception& error) {
      post([this, started_at, reason = std::string(error.what())] {
        handle_renewal_result(started_at, std::nullopt, reason);
      });
    }
  });
}

void MemberDriver::handle_renewal_result(Time started_at, std::optional<bool> is_live,
                                         std::string error) {
  const Time now = schedule_iteration_();
  if (!error.empty() && renewal_error_.empty()) spdlog::warn("{}; trying again", error);
  renewal_error_ = std::move(error);
  session_expired_ = is_live == false;
  if (session_expired_) return;
  if (is_live) {
    last_renewal_time_ = started_at;
    member_.handle_renewal(started_at + store_->get_clock_offset(), now);
  }
  renewal_timer_.set_deadline(started_at + (is_live ? kSessionRenewalInterval : kRenewRetryDelay));
}

}  // namespace allot::coordinator
