#pragma once

#include <memory>
#include <string>

#include "common/status.h"
#include "scheduler/api/security.h"
#include "scheduler/engine/services.h"

namespace cistern {

// Makes gRPC keep to kSocketReadBytes, which it would otherwise ignore. It reads this setting from
// the environment, once, so call this before any thread starts and before any other use of gRPC.
void LimitGrpcReads();

// Serves cistern.v1, grpc.health.v1 and reflection on one TCP port, on threads of its own.
class GrpcServer {
 public:
  // Port 0 picks a free one. A port that is in use is an error. What `services` refers to must
  // outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const Services& services,
                                                           const Security& security,
                                                           const std::string& host, int port);
  ~GrpcServer();

  int port() const;

  // Refuses every later call with a prompt or tokens. The server is drained once the earlier calls
  // have ended, and their clients have acknowledged the replies over TCP.
  void BeginDrain();
  bool drained() const;

  // Gives replies under way a moment, cancels the rest, drops every Generation and joins the
  // threads. A repeat does nothing.
  void Stop();

 private:
  struct Parts;

  explicit GrpcServer(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace cistern
