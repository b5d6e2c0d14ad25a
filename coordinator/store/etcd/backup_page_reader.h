#pragma once

#include "coordinator/store/etcd/etcd_bucket_log.h"

namespace allot::coordinator::etcd {

// Reads backup pages while other coordinators write. Bucket records come first, so that none has a
// later generation than the catalog. The catalog log follows, one chunk per page, up to the minimum
// prepared index after the last bucket record was read.
struct BackupPageReader {
  EtcdClient& client;
  const BudgetIndex& budget_index;
  EtcdBucketLog& bucket_log;
  // Pages are on the clock of `session_id`, which is now() plus `clock_offset`.
  MemberSessionId session_id;
  Duration clock_offset;

  WriteBatch read_bucket_page(Store::Position& position) const;
  // Requires that `position.partition` has reached kShardCount.
  WriteBatch read_catalog_page(Store::Position& position) const;
};

}  // namespace allot::coordinator::etcd
