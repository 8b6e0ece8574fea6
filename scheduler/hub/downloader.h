#pragma once

#include <cstdint>
#include <functional>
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
  int64_t left_bytes = 0;  // How much of the total is not in the cache yet.
};

// Downloads the files of one commit from the hub into the cache, and retries after temporary
// failures. Errors have HubClient's codes. Not thread-safe.
class Downloader {
 public:
  // `cached_commit` is the commit of a complete snapshot in the cache, if there is one. That
  // snapshot can be served instead, so failures are then retried only once the hub has named a
  // different commit. The references must outlive the downloader.
  Downloader(const std::string& model_id, const HubOptions& options, RepoCache& cache,
             DownloadProgress& progress, std::optional<std::string> cached_commit);

  // The commit that the options' revision names now, which must have the file `name`. The calls
  // below are about that commit.
  absl::StatusOr<std::string> FindCommit(const std::string& name);

  absl::StatusOr<RemoteFile> Describe(const std::string& name);

  // Whether the commit has the file.
  absl::StatusOr<bool> Exists(const std::string& name);

  // Makes sure that the commit's snapshot has the file. False if the commit has no such file.
  absl::StatusOr<bool> Fetch(const std::string& name);

  absl::StatusOr<DownloadSize> SizeOf(const std::set<std::string>& names);

  // Gives `take` the bytes [begin, end) in order, without caching them. If the file's size is not
  // known, they may stop short.
  absl::Status ReadRange(const RemoteFile& file, int64_t begin, int64_t end,
                         const std::function<absl::Status(std::string_view)>& take);

  // The names of the revision's files. It may be called before FindCommit.
  absl::StatusOr<std::vector<std::string>> ListFiles();

  // The same, where the list is only a hint: it is asked for once, and may be empty.
  std::vector<std::string> TryToListFiles();

  // Whether any file got a 404 that named no commit. Such a reply may come from a proxy, or from a
  // mirror that lacks the file, so it does not prove that the model lacks it.
  bool saw_unconfirmed_404() const { return saw_unconfirmed_404_; }

 private:
  absl::StatusOr<RemoteFile> DescribeWithRetries(const std::string& revision,
                                                 const std::string& name);
  absl::Status WriteBlob(const RemoteFile& file);
  absl::Status FillAndPublish(const RemoteFile& file, PartialBlob& blob);

  // Sleeps before the next attempt, given the number of failures in a row. Returns `failure`
  // instead if there should be no more attempts.
  absl::Status WaitToRetry(const absl::Status& failure, int num_failures);

  const HubOptions& options_;
  RepoCache& cache_;
  DownloadProgress& progress_;
  HubClient client_;
  std::optional<std::string> cached_commit_;
  std::string commit_;
  bool saw_unconfirmed_404_ = false;
  std::map<std::string, RemoteFile> described_;  // By name.
};

}  // namespace cistern
