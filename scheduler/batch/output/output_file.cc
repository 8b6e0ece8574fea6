#include "scheduler/batch/output/output_file.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <filesystem>
#include <span>
#include <thread>

#include "common/os/read_at.h"
#include "common/units.h"
#include "scheduler/batch/file_version.h"

namespace cistern {
namespace {

constexpr int64_t kBufferBytes = 64 * kKiB;
constexpr std::chrono::seconds kSyncPeriod(1);
constexpr int kStopPollMilliseconds = 1000;

// A job that was killed a moment ago may still hold its lock.
constexpr int kLockTries = 50;
constexpr std::chrono::milliseconds kLockPause(20);

constexpr std::string_view kWrittenByAnother = "written to by another program";

// Also succeeds on a file system that has no locks.
bool TryLock(const Descriptor& file) {
  return flock(file.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

bool IsOpenAs(int descriptor, const struct stat& file) {
  struct stat about{};
  return fstat(descriptor, &about) == 0 && IsSameFile(about, file);
}

// Without this, a power cut can lose a new file even though its contents were synced. Many file
// systems cannot sync a folder, so only an I/O error counts as a failure.
absl::Status SyncFolderOf(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(".") / path;
  const Descriptor opened(open(folder.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  if (!opened.valid() || fsync(opened.get()) == 0 || errno != EIO) return absl::OkStatus();
  return SystemError(EIO, "cannot write to the folder of " + path);
}

}  // namespace

// Each try opens the name again, since a job that held the lock may have removed its file.
absl::StatusOr<OutputFile> OutputFile::Open(const std::string& path, const Descriptor& input) {
  for (int i = 0; i < kLockTries; ++i) {
    struct stat earlier{};
    const bool is_new = lstat(path.c_str(), &earlier) != 0;
    ASSIGN_OR_RETURN(OutputFile output, OpenUnlocked(path, input));
    if (!output.is_file_) return output;
    if (TryLock(output.file_) && output.CheckUnchanged().ok()) {
      output.remove_on_close_ = is_new && output.size_bytes_ == 0;
      return output;
    }
    std::this_thread::sleep_for(kLockPause);
  }
  return absl::FailedPreconditionError(fmt::format("another job is writing {}", path));
}

absl::StatusOr<OutputFile> OutputFile::OpenUnlocked(const std::string& path,
                                                    const Descriptor& input) {
  const bool is_stdout = path == "-" || path == "/dev/stdout";
  const std::string name = is_stdout ? "stdout" : path;
  Descriptor file(is_stdout ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                            : open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
  struct stat about{};
  if (!file.valid() || fstat(file.get(), &about) != 0) return SystemError(errno, name);
  OutputFile output(name, std::move(file));
  output.opened_ = about;
  output.is_file_ = output.is_regular() && !is_stdout;
  if (output.is_regular() && IsOpenAs(input.get(), about)) {
    return Invalid("{} is the input as well as the output: give another output", name);
  }
  if (output.is_file_ && IsOpenAs(STDERR_FILENO, about)) {
    return Invalid("{} is stderr as well as the output: send stderr to another file", name);
  }
  if (output.is_file_) output.size_bytes_ = about.st_size;
  return output;
}

OutputFile::~OutputFile() {
  if (remove_on_close_ && file_.valid() && CheckUnchanged().ok()) unlink(name_.c_str());
}

absl::Status OutputFile::Keep(int64_t num_bytes, std::function<bool()> should_stop) {
  should_stop_ = std::move(should_stop);
  if (num_bytes == 0) return absl::OkStatus();
  whole_rows_bytes_ = synced_bytes_ = num_bytes;
  RETURN_IF_ERROR(CheckUnchanged());
  ASSIGN_OR_RETURN(hash_, HashOfStart(num_bytes));
  // The bytes just hashed must be the ones that the caller checked after Open.
  if (struct stat now{}; fstat(file_.get(), &now) == 0 && !IsSameVersion(now, opened_)) {
    return ChangedByOthers(kWrittenByAnother);
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Begin() {
  remove_on_close_ = false;
  if (!is_file_) return absl::OkStatus();
  RETURN_IF_ERROR(CheckUnchanged());
  if (size_bytes_ > whole_rows_bytes_ && ftruncate(file_.get(), whole_rows_bytes_) != 0) {
    return SystemError(errno, name_);
  }
  size_bytes_ = whole_rows_bytes_;
  return SyncFolderOf(name_);
}

absl::Status OutputFile::Write(std::string_view text) {
  buffer_ += text;
  // Only a long row is written in parts, so a kill seldom tears one.
  const int64_t enough_bytes = text.ends_with('\n') ? kBufferBytes : 2 * kBufferBytes;
  return std::ssize(buffer_) >= enough_bytes ? WriteBuffer() : absl::OkStatus();
}

absl::Status OutputFile::Flush() {
  if (Clock::now() - synced_at_ >= kSyncPeriod) return Sync();
  return buffer_.empty() ? absl::OkStatus() : WriteBuffer();
}

absl::Status OutputFile::Sync() {
  RETURN_IF_ERROR(WriteBuffer());
  synced_at_ = Clock::now();
  return synced_bytes_ == whole_rows_bytes_ ? absl::OkStatus() : SyncToDisk();
}

absl::Status OutputFile::SyncToDisk() {
  if (!is_regular()) return absl::OkStatus();
  // Some file systems report a failed write only when a descriptor is closed. Closing a duplicate
  // keeps the lock. EINVAL means that the file system cannot sync.
  if ((fdatasync(file_.get()) == 0 || errno == EINVAL) &&
      close(fcntl(file_.get(), F_DUPFD_CLOEXEC, 0)) == 0) {
    synced_bytes_ = whole_rows_bytes_;
    return absl::OkStatus();
  }
  const int error_number = errno;
  // The page cache may still show rows that are not on disk, and a resumed job would trust them.
  TruncateTo(synced_bytes_);
  return SystemError(error_number, "cannot write to " + name_);
}

absl::Status OutputFile::Finish() {
  RETURN_IF_ERROR(WriteBuffer());
  RETURN_IF_ERROR(SyncToDisk());
  if (!is_file_) return CheckUnchanged();
  const absl::StatusOr<StableHash> found = HashOfStart(size_bytes_);
  RETURN_IF_ERROR(CheckUnchanged());
  RETURN_IF_ERROR(found.status());
  return found->value() == hash_.value() ? absl::OkStatus() : ChangedByOthers(kWrittenByAnother);
}

absl::Status OutputFile::CheckUnchanged() const {
  if (!is_regular()) return absl::OkStatus();
  struct stat now{};
  if (fstat(file_.get(), &now) != 0) return SystemError(errno, "cannot write to " + name_);
  if (is_file_) {
    struct stat named{};
    if (stat(name_.c_str(), &named) != 0) return ChangedByOthers("removed or renamed");
    if (!IsSameFile(named, now)) return ChangedByOthers("replaced by another file");
    if (now.st_size > size_bytes_) return ChangedByOthers(kWrittenByAnother);
  }
  if (now.st_nlink == 0 && opened_.st_nlink > 0) return ChangedByOthers("removed or replaced");
  return now.st_size < size_bytes_ ? ChangedByOthers("cut short") : absl::OkStatus();
}

absl::Status OutputFile::ChangedByOthers(std::string_view how) const {
  const std::string_view remedy =
      how == kWrittenByAnother ? "; take out any line that is not one of the job's rows" : "";
  return absl::DataLossError(
      fmt::format("{}: the output was {} while the job ran{}", name_, how, remedy));
}

absl::StatusOr<StableHash> OutputFile::HashOfStart(int64_t num_bytes) const {
  const Descriptor file(open(name_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!file.valid()) return SystemError(errno, "cannot read " + name_);
  StableHash hash;
  for (int64_t offset_bytes = 0; offset_bytes < num_bytes; offset_bytes += kBufferBytes) {
    if (should_stop_()) return absl::CancelledError("interrupted");
    std::string piece(std::min(num_bytes - offset_bytes, kBufferBytes), '\0');
    const int64_t size = ReadAt(file.get(), offset_bytes, std::as_writable_bytes(std::span(piece)));
    if (size < 0) return SystemError(errno, "cannot read " + name_);
    if (size < std::ssize(piece)) return ChangedByOthers("cut short");
    hash.Add(piece);
  }
  return hash;
}

// Called only after another error, which is the one to report, so it ignores its own errors.
void OutputFile::TruncateTo(int64_t size_bytes) {
  if (is_file_ && CheckUnchanged().ok() && ftruncate(file_.get(), size_bytes) == 0) {
    size_bytes_ = whole_rows_bytes_ = size_bytes;
  }
}

absl::Status OutputFile::WriteBuffer() {
  const std::string text = std::exchange(buffer_, {});
  RETURN_IF_ERROR(CheckUnchanged());
  for (std::string_view rest = text; !rest.empty();) {
    const absl::StatusOr<size_t> size = WriteSome(rest);
    if (!size.ok()) {
      TruncateTo(whole_rows_bytes_);
      return WithContext(size.status(), "cannot write to " + name_);
    }
    RETURN_IF_ERROR(CountWritten(rest.substr(0, *size)));
    rest.remove_prefix(*size);
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> OutputFile::WriteSome(std::string_view text) const {
  if (!is_regular()) {
    // A pipe that is ready accepts this much without blocking.
    text = text.substr(0, PIPE_BUF);
    pollfd writable{.fd = file_.get(), .events = POLLOUT};
    while (poll(&writable, 1, kStopPollMilliseconds) <= 0) {
      if (should_stop_()) return absl::CancelledError("interrupted while nothing was reading it");
    }
  }
  const ssize_t size = write(file_.get(), text.data(), text.size());
  if (size >= 0) return size;
  if (errno == EINTR || errno == EAGAIN) return 0;
  return absl::UnknownError(std::error_code(errno, std::generic_category()).message());
}

absl::Status OutputFile::CountWritten(std::string_view text) {
  if (!is_regular() || text.empty()) return absl::OkStatus();
  const int64_t end_bytes = lseek(file_.get(), 0, SEEK_CUR);
  const int64_t start_bytes = end_bytes - std::ssize(text);
  if (is_file_ && start_bytes != size_bytes_) {
    // The file changed between the check and the write, so the text follows the wrong row. Removing
    // it keeps the file resumable.
    const absl::Status cause =
        ChangedByOthers(start_bytes < size_bytes_ ? "cut short" : kWrittenByAnother);
    size_bytes_ = end_bytes;
    TruncateTo(start_bytes);
    return cause;
  }
  if (const size_t last = text.rfind('\n'); last != std::string_view::npos) {
    whole_rows_bytes_ = start_bytes + static_cast<int64_t>(last) + 1;
  }
  size_bytes_ = end_bytes;
  hash_.Add(text);
  return absl::OkStatus();
}

}  // namespace cistern
