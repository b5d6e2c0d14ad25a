#include "tests/proxies/grpc_client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "tests/support/process.h"

namespace allot::test {

GrpcClient::GrpcClient(int port) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  channel_ = grpc::CreateCustomChannel("ipv4:127.0.0.1:" + std::to_string(port),
                                       grpc::InsecureChannelCredentials(), arguments);
}

GrpcReply GrpcClient::call(const std::string& method, const std::string& message) const {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kTestTimeout);
  for (const auto& [name, value] : metadata) context.AddMetadata(name, value);
  grpc::Slice slice(message);
  grpc::CompletionQueue queue;
  grpc::ByteBuffer response;
  grpc::Status status;
  const auto call =
      grpc::GenericStub(channel_).PrepareUnaryCall(&context, method, {&slice, 1}, &queue);
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool finished = false;
  queue.Next(&tag, &finished);
  GrpcReply reply{status.error_code(), status.error_message()};
  if (response.DumpToSingleSlice(&slice).ok()) reply.message.assign(slice.begin(), slice.end());
  return reply;
}

}  // namespace allot::test
