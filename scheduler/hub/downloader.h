#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/status.h"
#include "scheduler/hub/hub_client.h"
#include "scheduler/hub/hub_options.h"
#include "scheduler/hub/partial_blob.h"
#include "scheduler/hub/progress.h"
#include "scheduler/hub/repo_cache.h"

namespace cistern {

struct DownloadSize {
  int64_t total_bytes = 0;
  int64_t left_bytes = 0;  // Of those, what the cache does not have.
};

// Brings the files of one commit from the hub into the cache, trying again after failures that may
// pass. Errors have HubClient's codes. Not thread-safe.
class Downloader {
 public:
  // `cached_commit` is that of a complete snapshot, if there is one. That can stand in for the hub,
  // so a failure is tried again only once a newer commit has been seen. The references must outlive
  // the downloader.
  Downloader(const std::string& model_id, const HubOptions& options, RepoCache& cache,
             DownloadProgress& progress, std::optional<std::string> cached_commit);

  // The commit that the options' revision names now. The calls below are about that commit.
  absl::StatusOr<std::string> FindCommit();

  // Whether the commit has the file.
  absl::StatusOr<bool> Exists(const std::string& name);

  // Makes sure that the commit's snapshot has the file. False if the commit has no such file.
  absl::StatusOr<bool> Fetch(const std::string& name);

  absl::StatusOr<DownloadSize> SizeOf(const std::set<std::string>& names);

  // The names of the revision's files, as far as the hub tells. For explaining a failure.
  std::vector<std::string> ListFiles();

  // Whether a file was said to be missing with no commit named. That may be a proxy's answer, or
  // that of a mirror which lacks what the hub has.
  bool saw_bare_404() const { return saw_bare_404_; }

 private:
  absl::StatusOr<RemoteFile> Describe(const std::string& name);
  absl::StatusOr<RemoteFile> Ask(const std::string& revision, const std::string& name);
  absl::Status WriteBlob(const RemoteFile& file);
  absl::Status FillAndPublish(const RemoteFile& file, PartialBlob& blob);

  // Waits before another attempt, after this many failures in a row. If there is to be none,
  // returns the failure instead.
  absl::Status WaitToRetry(const absl::Status& failure, int num_failures);

  const HubOptions& options_;
  RepoCache& cache_;
  DownloadProgress& progress_;
  HubClient client_;
  std::optional<std::string> cached_commit_;
  std::string commit_;
  bool saw_bare_404_ = false;
  std::map<std::string, RemoteFile> described_;  // By name.
};

}  // namespace cistern
