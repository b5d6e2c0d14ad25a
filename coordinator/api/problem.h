#pragma once

#include <format>
#include <stdexcept>
#include <string_view>

namespace allot::coordinator::api {

// The HTTP status and the `code` of an RFC 9457 problem. Codes are public: openapi.json lists them.
struct ProblemType {
  int status;
  std::string_view code;
};

inline constexpr ProblemType kInvalidRequest{400, "invalid_request"};
// Its detail starts with "body:LINE: ".
inline constexpr ProblemType kInvalidFile{400, "invalid_file"};
inline constexpr ProblemType kOriginForbidden{403, "origin_forbidden"};
inline constexpr ProblemType kPathNotFound{404, "path_not_found"};
inline constexpr ProblemType kBudgetNotFound{404, "budget_not_found"};
inline constexpr ProblemType kOverrideNotFound{404, "override_not_found"};
inline constexpr ProblemType kMethodNotAllowed{405, "method_not_allowed"};
inline constexpr ProblemType kCatalogFull{409, "catalog_full"};
inline constexpr ProblemType kBackupExpired{410, "backup_expired"};
inline constexpr ProblemType kPreconditionFailed{412, "precondition_failed"};
inline constexpr ProblemType kOverloaded{503, "overloaded"};
inline constexpr ProblemType kUnavailable{503, "unavailable"};

// The detail of each of these ends with a semicolon and a remedy in HTTP terms, which allotctl
// replaces with its own flags.
inline constexpr ProblemType kKeyRequired{400, "key_required"};
inline constexpr ProblemType kTokenRequired{401, "token_required"};
inline constexpr ProblemType kPermissionDenied{403, "permission_denied"};
inline constexpr ProblemType kForceRequired{409, "force_required"};
inline constexpr ProblemType kUsageUnverified{503, "usage_unverified"};

// Thrown to reject a request. what() is the reply's `detail`.
class Problem : public std::runtime_error {
 public:
  template <class... Args>
  Problem(ProblemType type, std::format_string<Args...> detail, Args&&... args)
      : runtime_error(std::format(detail, std::forward<Args>(args)...)), type_(type) {}
  [[nodiscard]] ProblemType get_type() const { return type_; }

 private:
  ProblemType type_;
};

}  // namespace allot::coordinator::api
