#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cistern/worker/v1/worker.pb.h"
#include "common/model/files_stamp.h"
#include "worker/runtime/worker.h"
#include "worker/service/worker_server.h"

namespace cistern {

// Answers Initialize. It checks that this host has the scheduler's model and enough memory for its
// rank, and has the worker unload any other model. Thread-safe.
class Initializer {
 public:
  // The references must outlive it.
  Initializer(const WorkerServer::Options& options, Worker& worker)
      : options_(options), worker_(worker) {}

  absl::Status Run(const worker::v1::InitializeRequest& request,
                   worker::v1::InitializeResponse& response);

 private:
  struct Load {
    uint64_t fingerprint = 0;
    Capacity capacity;
    int rank = 0;

    friend bool operator==(const Load&, const Load&) = default;
  };

  // Where a load came from.
  struct Source {
    std::filesystem::path dir;
    uint64_t files_stamp = kNoStamp;
  };

  struct Held {
    Load load;
    Source source;
  };

  std::vector<std::filesystem::path> FoldersFor(const worker::v1::InitializeRequest& request) const;
  bool CanKeep(const Load& load, const worker::v1::InitializeRequest& request) const;
  static absl::StatusOr<Load> LoadFor(const worker::v1::InitializeRequest& request);
  absl::StatusOr<Source> MakeRoomFor(const Load& load,
                                     const std::vector<std::filesystem::path>& folders);
  std::string CollectiveHost(const std::string& host_as_called) const;

  const WorkerServer::Options& options_;
  Worker& worker_;
  std::mutex mutex_;
  std::optional<Held> held_;
};

}  // namespace cistern
