#pragma once

#include "coordinator/store/etcd/etcd_client.h"
#include "coordinator/store/identity.h"

// Creates and restores the store under an etcd prefix.
namespace allot::coordinator::etcd {

// The value of KeyLayout::format in a usable store.
inline constexpr std::string_view kStoreFormat = "allot 1";

// Creates an empty store with `origin` if the prefix has no keys, and adds an identity to a store
// of release 0.2.0. Throws if the prefix contains anything but a store.
void ensure_store(EtcdClient& client, StoreOrigin origin);
// As restore_etcd_store().
void restore_store(EtcdEndpoints& endpoints, const Store::BatchSource& source);

}  // namespace allot::coordinator::etcd
