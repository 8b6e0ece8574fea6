#include "scheduler/cli/client/server_channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "common/rpc/grpc_status.h"

namespace cistern {

absl::StatusOr<ServerChannel> ServerChannel::Open(const ClientOptions& options) {
  grpc::ChannelArguments arguments;
  // `http_proxy` is set for the hub's sake, and would send even a loopback call through the proxy.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // By default the pause between tries grows to two minutes, long after a server is back.
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  return ServerChannel(
      options.server,
      grpc::CreateCustomChannel(options.server, grpc::InsecureChannelCredentials(), arguments));
}

std::unique_ptr<grpc::ClientContext> ServerChannel::NewContext() const {
  return std::make_unique<grpc::ClientContext>();
}

absl::Status ServerChannel::Explain(const grpc::Status& status) const {
  if (status.error_code() != grpc::UNAVAILABLE) return FromGrpcStatus(status);
  switch (channel_->GetState(/*try_to_connect=*/false)) {
    case GRPC_CHANNEL_READY:
      return FromGrpcStatus(status);
    case GRPC_CHANNEL_IDLE:
      return WithContext(FromGrpcStatus(status), "lost the server at " + address_);
    default:
      return absl::UnavailableError(fmt::format(
          "no gRPC server answers at {}: start one with `cistern serve`, or give --server",
          address_));
  }
}

}  // namespace cistern
