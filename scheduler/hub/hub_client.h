#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "common/status.h"
#include "scheduler/hub/http_session.h"
#include "scheduler/hub/hub_options.h"
#include "scheduler/hub/remote_file.h"

namespace cistern {

// Makes requests to the hub about one model, with no retries. A temporary failure is UNAVAILABLE, a
// refusal or an unknown model is PERMISSION_DENIED, and an unknown revision is NOT_FOUND. Not
// thread-safe.
class HubClient {
 public:
  // `options` must outlive the client.
  HubClient(std::string model_id, const HubOptions& options);

  absl::StatusOr<RemoteFile> Describe(const std::string& revision, const std::string& name);

  // OK does not promise that all of the range came, and the sink may be given more.
  absl::Status Read(const RemoteFile& file, HttpRange range, const BodySink& sink);

  // Includes the files in sub-folders. UNIMPLEMENTED if the hub gives no list, as many mirrors do
  // not, or one of over 4 MiB.
  absl::StatusOr<std::vector<std::string>> ListFiles(const std::string& revision);

  // How long the latest reply asked its client to wait before another request. Zero if it did not.
  std::chrono::seconds RequestedWait() const;

 private:
  std::string UrlOf(const std::string& revision, const std::string& name) const;

  // Explains the latest reply, which had this failing status.
  absl::Status Failure(int status) const;

  std::string model_id_;
  const HubOptions& options_;
  HttpSession session_;
};

}  // namespace cistern
