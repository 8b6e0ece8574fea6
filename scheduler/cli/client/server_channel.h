#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <string>
#include <utility>

#include "common/status.h"
#include "scheduler/cli/client/client_options.h"

namespace cistern {

// The way to a server's gRPC port. It connects on the first call, and again after a loss.
// Thread-safe, and copies share the connection.
class ServerChannel {
 public:
  static absl::StatusOr<ServerChannel> Open(const ClientOptions& options);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  // Every call on the channel needs one.
  std::unique_ptr<grpc::ClientContext> NewContext() const;

  // A call's status. gRPC's own account of a failed connection is long, and names no remedy.
  absl::Status Explain(const grpc::Status& status) const;

 private:
  ServerChannel(std::string address, std::shared_ptr<grpc::Channel> channel)
      : address_(std::move(address)), channel_(std::move(channel)) {}

  std::string address_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace cistern
