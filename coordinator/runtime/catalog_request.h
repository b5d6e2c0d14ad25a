#pragma once

#include "coordinator/core/catalog/catalog.h"

namespace allot::coordinator {

// A queued request to change the catalog. Every method runs on the runtime's loop.
class CatalogRequest {
 public:
  struct Failure {
    std::string error_message;
    bool outcome_unknown = false;  // Only in a cluster: the update may have been committed.

    [[nodiscard]] std::string format_message(const std::string& subject,
                                             const std::string& participle) const {
      return subject + (outcome_unknown ? " may or may not have been " : " was not ") + participle +
             ": " + error_message;
    }
  };

  virtual ~CatalogRequest() = default;
  // Called repeatedly at the head of the queue until it returns true; plan_operations() follows.
  // Each call must be short. `catalog` is unchanged while `version` is the same.
  virtual bool prepare_step(const Catalog& /*catalog*/, std::uint64_t /*version*/) { return true; }
  // Called after all earlier requests have completed, and again after a conflict with another
  // coordinator's update. An empty result completes the request.
  virtual std::vector<CatalogOperation> plan_operations(const Catalog& catalog) = 0;
  // Otherwise exactly one of these completes it. A request may fail before it is planned.
  virtual void handle_commit(const Catalog& catalog) = 0;
  virtual void handle_failure(const Failure& failure) = 0;
};

}  // namespace allot::coordinator
