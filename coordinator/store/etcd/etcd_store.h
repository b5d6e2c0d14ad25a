#pragma once

#include "coordinator/store/cluster_store.h"
#include "coordinator/store/etcd/etcd_options.h"
#include "coordinator/store/identity.h"

namespace allot::coordinator {

// Starts a member session, after creating an empty store with `origin` if the prefix has none.
// Throws StoreError, also if the store's catalog may not replace the one in memory, which has
// `binding`.
std::unique_ptr<ClusterStore> open_etcd_store(const EtcdOptions& options,
                                              const std::string& advertised_url,
                                              StoreOrigin origin = StoreOrigin::kEmpty,
                                              const StoreBinding& binding = {});

// Atomically creates a store from `source`, which it reads twice. Its shards start as after a
// crash, and its clock resumes from the last batch's. Throws StoreError, also if the prefix has a
// store.
void restore_etcd_store(const EtcdOptions& options, const Store::BatchSource& source);

}  // namespace allot::coordinator
