#pragma once

#include <string>

#include "common/status.h"
#include "scheduler/cli/hub/hub_client.h"
#include "scheduler/cli/hub/hub_options.h"
#include "scheduler/cli/hub/partial_blob.h"
#include "scheduler/cli/hub/progress.h"
#include "scheduler/cli/hub/repo_cache.h"

namespace cistern {

// Brings one model's files from the hub into the cache, trying again after failures that may pass.
// Errors have HubClient's codes. Not thread-safe.
class Downloader {
 public:
  // The references must outlive the downloader.
  Downloader(const std::string& model_id, const HubOptions& options, const RepoCache& cache,
             DownloadProgress& progress);

  // The commit that the options' revision names now. Without `retry` it asks only once.
  absl::StatusOr<std::string> FindCommit(bool retry);

  // Makes sure that the commit's snapshot has the file. False if the commit has no such file.
  absl::StatusOr<bool> Fetch(const std::string& commit, const std::string& name);

 private:
  absl::StatusOr<RemoteFile> Describe(const std::string& revision, const std::string& name);
  absl::Status WriteBlob(const RemoteFile& file);
  absl::Status FillAndPublish(const RemoteFile& file, PartialBlob& blob);

  // Whether to try again after this many failures in a row. If so, waits first.
  bool WaitToRetry(const absl::Status& failure, int num_failures);

  const HubOptions& options_;
  const RepoCache& cache_;
  DownloadProgress& progress_;
  HubClient client_;
};

}  // namespace cistern
