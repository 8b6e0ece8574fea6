#include "scheduler/cli/hub/downloader.h"

#include <thread>
#include <utility>

#include "scheduler/cli/hub/names.h"

namespace cistern {
namespace {

constexpr int kMaxAttempts = 5;

// Every model has it, so asking about it finds the commit.
constexpr const char* kConfigFile = "config.json";

bool HasSize(const std::filesystem::path& path, int64_t size_bytes) {
  std::error_code error;
  return std::cmp_equal(std::filesystem::file_size(path, error), size_bytes) && !error;
}

}  // namespace

Downloader::Downloader(const std::string& model_id, const HubOptions& options,
                       const RepoCache& cache, DownloadProgress& progress)
    : options_(options), cache_(cache), progress_(progress), client_(model_id, options) {}

absl::StatusOr<std::string> Downloader::FindCommit(bool retry) {
  const std::string& revision = options_.revision;
  if (IsCommit(revision) && cache_.Has(revision, kConfigFile)) return revision;
  ASSIGN_OR_RETURN(const RemoteFile config, retry ? Describe(revision, kConfigFile)
                                                  : client_.Describe(revision, kConfigFile));
  if (config.exists) return config.commit;
  return absl::NotFoundError(fmt::format(
      "the hub has no {} for revision {}; check the model's name", kConfigFile, revision));
}

absl::StatusOr<bool> Downloader::Fetch(const std::string& commit, const std::string& name) {
  if (cache_.Has(commit, name)) return true;
  if (cache_.IsMarkedMissing(commit, name)) return false;

  ASSIGN_OR_RETURN(const RemoteFile file, Describe(commit, name));
  if (!file.exists) {
    if (file.commit == commit) cache_.MarkMissing(commit, name);
    return false;
  }
  if (file.commit != commit) {
    return Invalid("the hub was asked for commit {} and answered with {}", commit, file.commit);
  }
  const auto on_wait = [&] { progress_.Say("Waiting for another process to download " + name); };
  const auto write_and_link = [&] {
    if (!HasSize(cache_.Blob(file.hash), file.size_bytes)) RETURN_IF_ERROR(WriteBlob(file));
    return cache_.Link(commit, name, file.hash);
  };
  RETURN_IF_ERROR(cache_.WithBlobLock(file.hash, on_wait, write_and_link));
  return true;
}

absl::StatusOr<RemoteFile> Downloader::Describe(const std::string& revision,
                                                const std::string& name) {
  for (int num_failures = 1;; ++num_failures) {
    absl::StatusOr<RemoteFile> file = client_.Describe(revision, name);
    if (!WaitToRetry(file.status(), num_failures)) return file;
  }
}

absl::Status Downloader::WriteBlob(const RemoteFile& file) {
  PartialBlob blob(cache_.Blob(file.hash), file.hash, file.size_bytes);
  RETURN_IF_ERROR(blob.Open());
  // The fault may be in the bytes that an earlier process left, so bad ones get a second try.
  absl::Status status;
  for (int round = 0; round < 2; ++round) {
    status = FillAndPublish(file, blob);
    if (!absl::IsDataLoss(status)) break;
    RETURN_IF_ERROR(blob.Clear());
  }
  return status;
}

absl::Status Downloader::FillAndPublish(const RemoteFile& file, PartialBlob& blob) {
  const BodySink sink = [&](int64_t position, std::string_view bytes) {
    if (position != blob.size_bytes()) RETURN_IF_ERROR(blob.Clear());  // The range was ignored.
    RETURN_IF_ERROR(blob.Append(bytes));
    progress_.Advance(blob.size_bytes());
    return absl::OkStatus();
  };

  int64_t furthest_bytes = blob.size_bytes();
  int num_failures = 0;
  while (blob.size_bytes() < file.size_bytes) {
    progress_.Start(file.name, blob.size_bytes(), file.size_bytes);
    absl::Status status = client_.Read(file, blob.size_bytes(), sink);
    if (status.ok()) {
      if (blob.size_bytes() == file.size_bytes) break;
      status = absl::UnavailableError(
          fmt::format("the hub sent {} of {} bytes", blob.size_bytes(), file.size_bytes));
    }
    // An attempt that got further than any before it is forgiven, so a poor link still finishes.
    if (blob.size_bytes() > furthest_bytes) {
      furthest_bytes = blob.size_bytes();
      num_failures = 0;
    }
    if (!WaitToRetry(status, ++num_failures)) return status;
  }
  return blob.Publish();
}

bool Downloader::WaitToRetry(const absl::Status& failure, int num_failures) {
  if (!absl::IsUnavailable(failure) || num_failures >= kMaxAttempts) return false;
  progress_.Say(fmt::format("Trying again: {}", MessageOf(failure)));
  std::this_thread::sleep_for(options_.retry_delay * (1 << (num_failures - 1)));
  return true;
}

}  // namespace cistern
