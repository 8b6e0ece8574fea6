#include "scheduler/cli/batch/output_file.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <climits>
#include <filesystem>
#include <thread>

#include "common/units.h"

namespace cistern {
namespace {

constexpr size_t kBufferBytes = 64 * kKiB;
constexpr std::chrono::seconds kSyncPeriod(1);
constexpr int kStopPollMilliseconds = 1000;

// A job that was killed a moment ago may still be letting go.
constexpr int kLockTries = 50;
constexpr std::chrono::milliseconds kLockPause(20);

// A file system without locks gets none.
bool Lock(const Descriptor& file) {
  for (int i = 0; i < kLockTries; ++i) {
    if (flock(file.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
    std::this_thread::sleep_for(kLockPause);
  }
  return false;
}

// Without this, a new file's name can be lost with the power, whatever is in the file.
void SyncFolderOf(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(".") / path;
  const Descriptor opened(open(folder.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  if (opened.valid()) fsync(opened.get());
}

}  // namespace

absl::StatusOr<OutputFile> OutputFile::Open(const std::string& path, const Descriptor& input) {
  const bool is_stdout = path == "-" || path == "/dev/stdout";
  const std::string name = is_stdout ? "stdout" : path;
  struct stat earlier{};
  const bool is_new = !is_stdout && lstat(path.c_str(), &earlier) != 0;
  Descriptor file(is_stdout ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                            : open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  struct stat about{};
  if (!file.valid() || fstat(file.get(), &about) != 0) return SystemError(errno, name);
  if (struct stat source{}; S_ISREG(about.st_mode) && fstat(input.get(), &source) == 0 &&
                            source.st_dev == about.st_dev && source.st_ino == about.st_ino) {
    return Invalid("{} is the input as well as the output: give another output", name);
  }
  OutputFile output(name, std::move(file));
  output.is_file_ = !is_stdout && S_ISREG(about.st_mode);
  if (output.is_file_ && !Lock(output.file_)) {
    return absl::FailedPreconditionError(fmt::format("another job is writing {}", name));
  }
  output.is_unused_ = is_new;
  return output;
}

OutputFile::~OutputFile() {
  if (is_unused_ && file_.valid()) unlink(name_.c_str());
}

absl::Status OutputFile::Begin(int64_t num_kept_bytes, std::function<bool()> should_stop) {
  should_stop_ = std::move(should_stop);
  is_unused_ = false;
  if (!is_file_) return absl::OkStatus();
  size_bytes_ = whole_bytes_ = synced_bytes_ = num_kept_bytes;
  const bool is_longer = lseek(file_.get(), 0, SEEK_END) > size_bytes_;
  if ((is_longer && ftruncate(file_.get(), size_bytes_) != 0) ||
      lseek(file_.get(), size_bytes_, SEEK_SET) < 0) {
    return SystemError(errno, name_);
  }
  SyncFolderOf(name_);
  return absl::OkStatus();
}

absl::Status OutputFile::Write(std::string_view text) {
  buffer_ += text;
  // Only a long row is written in parts, so a kill seldom tears one.
  const size_t enough_bytes = text.ends_with('\n') ? kBufferBytes : 2 * kBufferBytes;
  return buffer_.size() >= enough_bytes ? WriteBuffer() : absl::OkStatus();
}

absl::Status OutputFile::Flush() {
  return Clock::now() - synced_at_ >= kSyncPeriod ? Sync() : WriteBuffer();
}

absl::Status OutputFile::Sync() {
  RETURN_IF_ERROR(WriteBuffer());
  if (!is_file_ || std::exchange(synced_bytes_, size_bytes_) == size_bytes_)
    return absl::OkStatus();
  if (fdatasync(file_.get()) != 0) return SystemError(errno, "cannot write to " + name_);
  synced_at_ = Clock::now();
  return absl::OkStatus();
}

absl::Status OutputFile::WriteBuffer() {
  const std::string text = std::exchange(buffer_, {});
  for (std::string_view rest = text; !rest.empty();) {
    const absl::StatusOr<size_t> size = WriteSome(rest);
    if (!size.ok()) {
      if (is_file_ && ftruncate(file_.get(), whole_bytes_) == 0) size_bytes_ = whole_bytes_;
      return WithContext(size.status(), "cannot write to " + name_);
    }
    const std::string_view written = rest.substr(0, *size);
    if (const size_t last = written.rfind('\n'); last != std::string_view::npos) {
      whole_bytes_ = size_bytes_ + static_cast<int64_t>(last) + 1;
    }
    size_bytes_ += std::ssize(written);
    rest.remove_prefix(*size);
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> OutputFile::WriteSome(std::string_view text) const {
  if (!is_file_) {
    // A pipe that is ready takes this much without blocking.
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

}  // namespace cistern
