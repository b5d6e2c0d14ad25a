#pragma once

#include <string>
#include <vector>

#include "common/net/address.h"

namespace allot::coordinator {

struct EtcdOptions {
  std::vector<net::Url> urls;
  std::string prefix = "/allot/";
  std::string ca_file;  // Empty selects the system's certificate authorities.
  std::string cert_file;
  std::string key_file;
  // If false, a prefix with no store is an error, so that an etcd that has lost its data is not
  // mistaken for a store with no budgets.
  bool may_create = true;
};

}  // namespace allot::coordinator
