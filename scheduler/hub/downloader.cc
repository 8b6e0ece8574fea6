#include "scheduler/hub/downloader.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "scheduler/hub/names.h"

namespace cistern {
namespace {

constexpr int kMaxAttempts = 5;

// The longest wait that the hub may ask for.
constexpr std::chrono::seconds kMaxWait(600);

// Sums of sizes are capped at this, so that false sizes from a mirror cannot overflow them.
constexpr int64_t kMaxSumBytes = int64_t{1} << 61;

void AddBytes(int64_t bytes, int64_t& sum) { sum += std::min(bytes, kMaxSumBytes - sum); }

}  // namespace

Downloader::Downloader(const std::string& model_id, const HubOptions& options, RepoCache& cache,
                       DownloadProgress& progress, std::optional<std::string> cached_commit)
    : options_(options),
      cache_(cache),
      progress_(progress),
      client_(model_id, options),
      cached_commit_(std::move(cached_commit)) {}

absl::StatusOr<std::string> Downloader::FindCommit(const std::string& name) {
  const std::string& revision = options_.revision;
  if (IsCommit(revision) && cache_.Has(revision, name)) return commit_ = revision;
  ASSIGN_OR_RETURN(const RemoteFile file, DescribeWithRetries(revision, name));
  if (file.commit != commit_) described_.clear();
  commit_ = file.commit;
  if (file.exists) return commit_;
  return absl::NotFoundError(
      fmt::format("the hub has no {} for revision {}; check the model's name", name, revision));
}

absl::StatusOr<bool> Downloader::Exists(const std::string& name) {
  if (cache_.Has(commit_, name)) return true;
  if (cache_.IsMarkedMissing(commit_, name)) return false;
  ASSIGN_OR_RETURN(const RemoteFile file, Describe(name));
  return file.exists;
}

absl::StatusOr<bool> Downloader::Fetch(const std::string& name) {
  ASSIGN_OR_RETURN(const bool exists, Exists(name));
  if (!exists || cache_.Has(commit_, name)) return exists;
  ASSIGN_OR_RETURN(const RemoteFile file, Describe(name));
  if (cache_.IsDamaged(commit_, name)) progress_.Say("Replacing the damaged copy of " + name);

  const Descriptor lock = cache_.TryToLock(
      file, [&] { progress_.Say("Waiting for another process to download " + name); });
  if (cache_.Has(commit_, name)) return true;
  const bool is_new = !cache_.HasBlob(file);
  if (is_new) RETURN_IF_ERROR(WriteBlob(file));
  RETURN_IF_ERROR(cache_.AddToSnapshot(file, is_new));
  return true;
}

absl::StatusOr<DownloadSize> Downloader::SizeOf(const std::set<std::string>& names) {
  DownloadSize size;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(const RemoteFile file, Describe(name));
    AddBytes(file.size_bytes.value_or(0), size.total_bytes);
    if (cache_.Has(commit_, name) || cache_.HasBlob(file)) continue;
    AddBytes(BytesLeft(cache_.Blob(file), file), size.left_bytes);
  }
  return size;
}

absl::Status Downloader::ReadRange(const RemoteFile& file, int64_t begin, int64_t end,
                                   const std::function<absl::Status(std::string_view)>& take) {
  // A server that ignores the range sends the whole file, and is cut off.
  const BodySink sink = [&](int64_t position, std::string_view bytes) {
    const int64_t bytes_end = position + std::ssize(bytes);
    if (const int64_t size = std::min(bytes_end, end) - begin; size > 0) {
      RETURN_IF_ERROR(take(bytes.substr(begin - position, size)));
      begin += size;
    }
    return bytes_end > end ? absl::CancelledError("past the range") : absl::OkStatus();
  };
  for (int num_failures = 1; begin < end; ++num_failures) {
    absl::Status status = client_.Read(file, {begin, end}, sink);
    if (begin == end || (status.ok() && !file.size_bytes)) break;
    if (status.ok()) status = absl::UnavailableError("the hub sent too few bytes");
    RETURN_IF_ERROR(WaitToRetry(status, num_failures));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Downloader::ListFiles() {
  for (int num_failures = 1;; ++num_failures) {
    absl::StatusOr<std::vector<std::string>> names = client_.ListFiles(options_.revision);
    if (names.ok()) return names;
    RETURN_IF_ERROR(WaitToRetry(names.status(), num_failures));
  }
}

std::vector<std::string> Downloader::TryToListFiles() {
  std::vector<std::string> names =
      client_.ListFiles(options_.revision).value_or(std::vector<std::string>());
  // Many mirrors serve files but no lists.
  if (names.empty() && !commit_.empty() && Exists(kAdapterFile).value_or(false)) {
    names.emplace_back(kAdapterFile);
  }
  return names;
}

absl::StatusOr<RemoteFile> Downloader::Describe(const std::string& name) {
  if (const auto known = described_.find(name); known != described_.end()) return known->second;
  ASSIGN_OR_RETURN(RemoteFile file, DescribeWithRetries(commit_, name));
  if (!file.exists && file.commit == commit_) cache_.MarkMissing(commit_, name);
  if (file.exists && file.commit != commit_) {
    return Invalid("the hub was asked for commit {} and answered with {}", commit_, file.commit);
  }
  return described_[name] = std::move(file);
}

absl::StatusOr<RemoteFile> Downloader::DescribeWithRetries(const std::string& revision,
                                                           const std::string& name) {
  for (int num_failures = 1;; ++num_failures) {
    absl::StatusOr<RemoteFile> file = client_.Describe(revision, name);
    if (file.ok()) {
      saw_unconfirmed_404_ |= !file->exists && file->commit.empty();
      return file;
    }
    RETURN_IF_ERROR(WaitToRetry(file.status(), num_failures));
  }
}

absl::Status Downloader::WriteBlob(const RemoteFile& file) {
  RETURN_IF_ERROR(MakeFolders(cache_.Blob(file).parent_path()));
  if (file.hash.empty()) {
    progress_.Say(fmt::format("The hub gives no hash of {}: only its size is checked", file.name));
  }
  for (int num_starts = 1;; ++num_starts) {
    PartialBlob blob(cache_.Blob(file), file);
    RETURN_IF_ERROR(blob.Open());
    // A wrong hash may be due to bytes that an earlier process left, so the download is tried once
    // more from the start.
    absl::Status status;
    for (int round = 0; round < 2; ++round) {
      status = FillAndPublish(file, blob);
      if (!absl::IsDataLoss(status)) break;
      RETURN_IF_ERROR(blob.Clear());
    }
    // On a file system where locks have no effect, another process may have finished first, or
    // taken over this process's partial file.
    if (status.ok() || cache_.HasBlob(file) || cache_.Has(commit_, file.name)) {
      return absl::OkStatus();
    }
    if (!blob.WasRemoved() || num_starts == kMaxAttempts) return status;
  }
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
  while (blob.size_bytes() != file.size_bytes) {
    if (!file.CanResume()) RETURN_IF_ERROR(blob.Clear());
    progress_.Start(file.name, blob.size_bytes(), file.size_bytes.value_or(0));
    absl::Status status = client_.Read(file, {.begin = blob.size_bytes()}, sink);
    if (status.ok()) {
      if (!file.size_bytes || blob.size_bytes() == *file.size_bytes) break;
      status = absl::UnavailableError(
          fmt::format("the hub sent {} of {} bytes", blob.size_bytes(), *file.size_bytes));
    }
    // Progress resets the count of failures, so a download over a poor connection still finishes.
    if (blob.size_bytes() > furthest_bytes) {
      furthest_bytes = blob.size_bytes();
      num_failures = 0;
    }
    RETURN_IF_ERROR(WaitToRetry(status, ++num_failures));
  }
  return blob.Publish();
}

absl::Status Downloader::WaitToRetry(const absl::Status& failure, int num_failures) {
  const bool can_use_cache = cached_commit_ && (commit_.empty() || commit_ == cached_commit_);
  if (!absl::IsUnavailable(failure) || can_use_cache || num_failures >= kMaxAttempts) {
    return failure;
  }
  const std::chrono::seconds wait = client_.RequestedWait();
  if (wait > kMaxWait) {
    return absl::UnavailableError(
        fmt::format("{}, and asks for a wait of {} s, which is over the limit of {} s; try later",
                    MessageOf(failure), wait.count(), kMaxWait.count()));
  }
  progress_.Say(fmt::format("Trying again{}: {}",
                            wait.count() > 0 ? fmt::format(" in {} s", wait.count()) : "",
                            MessageOf(failure)));
  std::this_thread::sleep_for(wait + options_.retry_delay * (1 << (num_failures - 1)));
  return absl::OkStatus();
}

}  // namespace cistern
