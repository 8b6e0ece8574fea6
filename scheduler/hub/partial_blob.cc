#include "scheduler/hub/partial_blob.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "common/units.h"
#include "scheduler/hub/blob_check.h"
#include "scheduler/hub/names.h"
#include "scheduler/hub/progress.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSuffix = ".incomplete";
constexpr std::string_view kWriterPrefix = ".cistern-";

// A file that grew more recently than this may well have a live writer.
constexpr std::chrono::seconds kRecent(10);
constexpr std::chrono::hours kAbandoned(24);

// The limit on a file whose size the hub does not give.
constexpr int64_t kMaxUnannouncedBytes = kGiB;

struct PartialFile {
  fs::path path;
  fs::path blob;
  int64_t size_bytes = 0;
  fs::file_time_type written;
};

// Finds "<blob>.cistern-<writer>.incomplete" and "<hash>.incomplete". Current versions of
// huggingface_hub name their partial files in a third way. Those are left alone, because they are
// written out of order and their writer needs them.
std::vector<PartialFile> PartialFilesIn(const fs::path& folder) {
  std::vector<PartialFile> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path& path = entry->path();
    const std::string stem = path.stem();
    const size_t writer = stem.rfind(kWriterPrefix);
    if (path.extension() != kSuffix || (writer == std::string::npos && !IsHash(stem))) continue;
    std::error_code gone;
    const auto size_bytes = static_cast<int64_t>(fs::file_size(path, gone));
    if (gone) continue;
    files.push_back(
        {path, folder / stem.substr(0, writer), size_bytes, fs::last_write_time(path, gone)});
  }
  return files;
}

std::vector<PartialFile> PartialFilesOf(const fs::path& blob) {
  std::vector<PartialFile> files = PartialFilesIn(blob.parent_path());
  std::erase_if(files, [&](const PartialFile& file) { return file.blob != blob; });
  return files;
}

// Has no bytes if there is nothing to resume.
PartialFile BestToResume(const fs::path& blob, const RemoteFile& remote) {
  PartialFile best;
  if (!remote.CanResume()) return best;
  for (const PartialFile& file : PartialFilesOf(blob)) {
    if (file.size_bytes > best.size_bytes && file.size_bytes <= remote.size_bytes) best = file;
  }
  return best;
}

}  // namespace

PartialBlob::PartialBlob(fs::path blob, const RemoteFile& remote)
    : blob_(std::move(blob)), remote_(remote) {}

PartialBlob::~PartialBlob() {
  if (!file_.valid() || WasRemoved()) return;
  if (size_bytes_ == 0 || !remote_.CanResume()) {
    unlink(path_.c_str());
  } else {
    RemoveSupersededFiles(/*even_if_recent=*/true);
  }
}

absl::Status PartialBlob::Open() {
  RETURN_IF_ERROR(StartFile());
  const PartialFile best = BestToResume(blob_, remote_);
  if (best.size_bytes > 0) ResumeFrom(best.path, best.size_bytes);
  RemoveSupersededFiles(/*even_if_recent=*/false);
  return absl::OkStatus();
}

bool PartialBlob::WasRemoved() const { return file_.valid() && access(path_.c_str(), F_OK) != 0; }

absl::Status PartialBlob::Append(std::string_view bytes) {
  const int64_t max_bytes = remote_.size_bytes.value_or(kMaxUnannouncedBytes);
  if (std::ssize(bytes) > max_bytes - size_bytes_) {
    return absl::DataLossError(
        fmt::format("the hub sent more than the {} bytes that {}", max_bytes,
                    remote_.size_bytes ? "it announced" : "a file of unannounced size may have"));
  }
  if (WasRemoved()) return absl::AbortedError(path_.string() + " was removed");
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file_.get(), bytes.data(), bytes.size(), size_bytes_);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return SystemError(errno, path_.string());
    size_bytes_ += written;
    bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

// Truncating would also cut the file under a writer that has taken it over.
absl::Status PartialBlob::Clear() {
  unlink(path_.c_str());
  return StartFile();
}

absl::Status PartialBlob::Publish() {
  // A blob is trusted by its name, so its bytes must reach the disk before the name does. Some
  // file systems have no fsync.
  if (fsync(file_.get()) != 0 && errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) {
    return SystemError(errno, path_.string());
  }
  if (!remote_.hash.empty()) {
    ASSIGN_OR_RETURN(const bool is_right, HasHash(path_, remote_.hash));
    if (!is_right) {
      return absl::DataLossError("the download is corrupt: its hash is not " + remote_.hash);
    }
  }
  if (rename(path_.c_str(), blob_.c_str()) != 0) return SystemError(errno, path_.string());
  file_ = Descriptor();
  for (const PartialFile& file : PartialFilesOf(blob_)) unlink(file.path.c_str());
  return absl::OkStatus();
}

absl::Status PartialBlob::StartFile() {
  path_ = NewPartialPath(blob_);
  size_bytes_ = 0;
  file_ = Descriptor();
  file_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  return file_.valid() ? absl::OkStatus() : SystemError(errno, path_.string());
}

// Errors are ignored, since they only leave more to download.
void PartialBlob::ResumeFrom(const fs::path& source, int64_t source_bytes) {
  // If the disk has no space for a copy, the other writer's file is renamed to be this one's. If
  // that writer is alive, it stops at its next write. Until then both write the same bytes at the
  // same offsets.
  if (!CheckFreeSpace(blob_.parent_path(), source_bytes + BytesLeft(blob_, remote_)).ok()) {
    Descriptor taken(open(source.c_str(), O_WRONLY | O_CLOEXEC));
    if (taken.valid() && rename(source.c_str(), path_.c_str()) == 0) {
      file_ = std::move(taken);
      size_bytes_ = source_bytes;
      return;
    }
  }
  ReadInPieces(source, [this](std::string_view bytes) { return Append(bytes); }).IgnoreError();
}

// Removes the other writers' partial files that cannot be resumed, or that are no longer than this
// writer's.
void PartialBlob::RemoveSupersededFiles(bool even_if_recent) const {
  // A file server's clock may differ from this machine's.
  std::error_code error;
  const fs::file_time_type now = fs::last_write_time(path_, error);
  if (error) return;
  for (const PartialFile& file : PartialFilesOf(blob_)) {
    const bool is_superseded = !remote_.CanResume() || file.size_bytes <= size_bytes_ ||
                               file.size_bytes > remote_.size_bytes;
    if (file.path != path_ && is_superseded && (even_if_recent || file.written < now - kRecent)) {
      unlink(file.path.c_str());
    }
  }
}

fs::path NewPartialPath(const fs::path& blob) {
  // A process id would not be unique among containers that share the cache.
  std::random_device random;
  return fmt::format("{}{}{:08x}{:08x}{}", blob.string(), kWriterPrefix, random(), random(),
                     kSuffix);
}

int64_t BytesLeft(const fs::path& blob, const RemoteFile& remote) {
  return remote.size_bytes.value_or(0) - BestToResume(blob, remote).size_bytes;
}

void RemoveAbandonedPartials(const fs::path& folder) {
  const fs::file_time_type now = fs::file_time_type::clock::now();
  for (const PartialFile& file : PartialFilesIn(folder)) {
    std::error_code ignored;
    if (file.written < now - kAbandoned || fs::exists(file.blob, ignored)) {
      unlink(file.path.c_str());
    }
  }
}

absl::Status CheckFreeSpace(const fs::path& folder, int64_t needed_bytes) {
  // Some network file systems report no blocks at all.
  std::error_code error;
  const fs::space_info disk = fs::space(folder, error);
  if (error || disk.capacity == 0) return absl::OkStatus();
  if (std::cmp_less_equal(needed_bytes, disk.available)) return absl::OkStatus();
  return absl::ResourceExhaustedError(fmt::format(
      "the download needs {} more, but the disk of {} has {} free; make room, or set HF_HUB_CACHE",
      InMebibytes(needed_bytes), folder.string(),
      InMebibytes(static_cast<int64_t>(disk.available))));
}

}  // namespace cistern
