#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <string>
#include <utility>

#include "common/status.h"
#include "scheduler/client/client_options.h"

namespace cistern {

// The way to a server's gRPC port. It connects on the first call, and again after a loss.
// Thread-safe, and copies share the connection.
class ServerChannel {
 public:
  // Fails if the key or a certificate cannot be read.
  static absl::StatusOr<ServerChannel> Open(const ClientOptions& options);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  // Every call on the channel needs one, which carries the key.
  std::unique_ptr<grpc::ClientContext> NewContext() const;

  // A call's status. gRPC's own account of a failed connection is long, and names no remedy.
  absl::Status Explain(const grpc::Status& status) const;

 private:
  ServerChannel(ClientOptions options, std::string key, std::shared_ptr<grpc::Channel> channel)
      : options_(std::move(options)), key_(std::move(key)), channel_(std::move(channel)) {}

  std::string WhyNoConnection(const std::string& message) const;

  ClientOptions options_;
  std::string key_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace cistern
