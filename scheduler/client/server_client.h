#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <utility>

#include "cistern/v1/inference.pb.h"
#include "common/status.h"
#include "scheduler/client/client_options.h"

namespace cistern {

// A connection to a server's gRPC port. Each call blocks until it has ended. Thread-safe.
class ServerClient {
 public:
  // Connects on the first call.
  static absl::StatusOr<ServerClient> Open(const ClientOptions& options);

  // An error from `on_part` ends the call with that error, and `stop` ends it with CANCELLED.
  absl::Status Generate(const v1::GenerateRequest& request,
                        const std::function<absl::Status(const v1::GenerateResponse&)>& on_part,
                        const std::stop_token& stop = {}) const;

  absl::StatusOr<v1::GetModelInfoResponse> GetModelInfo() const;
  absl::StatusOr<v1::GetStatusResponse> GetStatus() const;
  absl::StatusOr<v1::FlushCacheResponse> FlushCache() const;
  absl::StatusOr<v1::SleepResponse> Sleep() const;
  absl::StatusOr<v1::WakeResponse> Wake() const;

 private:
  struct Stubs;
  explicit ServerClient(std::shared_ptr<Stubs> stubs) : stubs_(std::move(stubs)) {}

  std::shared_ptr<Stubs> stubs_;
};

}  // namespace cistern
