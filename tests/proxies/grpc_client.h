#pragma once

#include <map>
#include <memory>
#include <string>

namespace grpc {
class Channel;
}

namespace allot::test {

struct GrpcReply {
  int status = 0;
  std::string error_message;
  std::string message;
};

// gRPC's own C++ client, for a loopback port. Thread-safe.
class GrpcClient {
 public:
  explicit GrpcClient(int port);

  [[nodiscard]] GrpcReply call(const std::string& method, const std::string& message) const;

  std::map<std::string, std::string> metadata;

 private:
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace allot::test
