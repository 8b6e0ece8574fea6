#include "scheduler/batch/input/batch_input.h"

#include <absl/strings/match.h>
#include <fcntl.h>
#include <poll.h>

#include <cerrno>

#include "common/units.h"
#include "scheduler/batch/file_version.h"

namespace cistern {
namespace {

constexpr size_t kReadBytes = 64 * kKiB;
constexpr int kStopPollMilliseconds = 100;

// The pause after a check grows with the time that the check took, so that a large file which is
// appended to all the time is not read all the time.
constexpr std::chrono::milliseconds kShortestCheckPause(50);
constexpr int kPausePerCheckTime = 20;

}  // namespace

BatchInput::BatchInput(const std::string& path, InputFormat format)
    : is_stdin_(path == "-"), name_(is_stdin_ ? "stdin" : path), format_(format) {}

absl::StatusOr<std::unique_ptr<BatchInput>> BatchInput::Open(const std::string& path,
                                                             std::optional<InputFormat> format) {
  const bool is_text = absl::EndsWithIgnoreCase(path, ".txt");
  std::unique_ptr<BatchInput> input(
      new BatchInput(path, format.value_or(is_text ? InputFormat::kText : InputFormat::kJson)));
  input->file_ = Descriptor(input->is_stdin_ ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                             : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!input->file_.valid()) return SystemError(errno, input->name_);
  RETURN_IF_ERROR(WithContext(input->Begin(), input->name_));
  return input;
}

absl::Status BatchInput::Begin() {
  is_file_ = fstat(file_.get(), &verified_version_) == 0 && S_ISREG(verified_version_.st_mode);
  if (!is_file_) {
    ASSIGN_OR_RETURN(rows_, RowSplitter::Open([this] { return ReadPipe(); }, format_));
    return absl::OkStatus();
  }
  start_bytes_ = lseek(file_.get(), 0, SEEK_CUR);
  RETURN_IF_ERROR(ReadThrough());
  return SeekToRow(0);
}

// Takes the file's checksums and counts its rows.
absl::Status BatchInput::ReadThrough() {
  ASSIGN_OR_RETURN(BlockChecksums checksums, BlockChecksums::Of(file_, start_bytes_));
  if (checksums_) RETURN_IF_ERROR(checksums_->Verify(file_));
  checksums_ = std::move(checksums);
  RETURN_IF_ERROR(SeekToRow(0));
  while (!has_ended_) RETURN_IF_ERROR(NextRow(/*max_bytes=*/0).status());
  num_rows_ = num_given_;
  return absl::OkStatus();
}

absl::Status BatchInput::SeekToRow(int64_t num_skipped) {
  const auto read = [this, index = int64_t{0}]() mutable {
    return checksums_->ReadBlock(file_, index++);
  };
  ASSIGN_OR_RETURN(rows_, RowSplitter::Open(read, format_));
  num_given_ = 0;
  last_given_digest_ = 0;
  has_ended_ = false;
  while (num_given_ < num_skipped && !has_ended_) {
    RETURN_IF_ERROR(NextRow(/*max_bytes=*/0).status());
  }
  return absl::OkStatus();
}

// Follows the name, as an editor saves by putting a new file in the old one's place.
absl::Status BatchInput::Verify(Reread reread) {
  if (!is_stdin_) {
    Descriptor named(open(name_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    if (named.valid()) file_ = std::move(named);
  }
  struct stat version{};
  if (fstat(file_.get(), &version) != 0) return SystemError(errno, "cannot be read");
  if (reread == Reread::kAlways || !IsSameVersion(version, verified_version_)) {
    RETURN_IF_ERROR(checksums_->Verify(file_));
  }
  verified_version_ = version;
  return absl::OkStatus();
}

absl::Status BatchInput::TakeInAppendedRows(Reread reread) {
  RETURN_IF_ERROR(Verify(reread));
  if (verified_version_.st_size <= checksums_->end_bytes()) return absl::OkStatus();
  const int64_t num_given = num_given_;
  const uint64_t last_digest = last_given_digest_;
  RETURN_IF_ERROR(ReadThrough());
  RETURN_IF_ERROR(SeekToRow(num_given));
  if (last_given_digest_ == last_digest) return absl::OkStatus();
  return absl::DataLossError(
      fmt::format("the input's row {} was still being written when the job ran it", num_given));
}

absl::StatusOr<std::optional<RowText>> BatchInput::Next(int64_t max_bytes,
                                                        const std::function<bool()>& should_stop) {
  const std::scoped_lock lock(mutex_);
  // If the file was still being written when it was opened, its last row was only a part of one.
  if (num_rows_ == num_given_ + 1) {
    RETURN_IF_ERROR(WithContext(TakeInAppendedRows(Reread::kIfModified), name_));
  }
  should_stop_ = &should_stop;
  absl::StatusOr<std::optional<RowText>> row = NextRow(max_bytes);
  should_stop_ = nullptr;
  if (!row.ok()) return WithContext(row.status(), name_);
  return row;
}

absl::StatusOr<std::optional<RowText>> BatchInput::NextRow(int64_t max_bytes) {
  ASSIGN_OR_RETURN(std::optional<RowText> row, rows_->Next(max_bytes));
  has_ended_ = !row;
  if (row) {
    num_given_ = row->number;
    last_given_digest_ = row->digest;
  }
  return row;
}

absl::StatusOr<bool> BatchInput::HasMoreRows() {
  if (!is_file_) return !has_ended_;
  if (num_rows_ == num_given_) {
    RETURN_IF_ERROR(WithContext(TakeInAppendedRows(Reread::kAlways), name_));
  }
  return num_rows_ != num_given_;
}

absl::Status BatchInput::CheckUnchanged() {
  if (!is_file_) return absl::OkStatus();
  const std::unique_lock lock(mutex_, std::try_to_lock);
  const Clock::time_point start = Clock::now();
  if (!lock || start < next_check_at_) return absl::OkStatus();
  const absl::Status status = Verify(Reread::kIfModified);
  next_check_at_ = start + kShortestCheckPause + kPausePerCheckTime * (Clock::now() - start);
  return WithContext(status, name_);
}

absl::Status BatchInput::Rewind() { return WithContext(SeekToRow(0), name_); }

absl::StatusOr<std::string> BatchInput::ReadPipe() const {
  std::string bytes(kReadBytes, '\0');
  while (should_stop_ == nullptr || !(*should_stop_)()) {
    pollfd readable{.fd = file_.get(), .events = POLLIN};
    if (poll(&readable, 1, kStopPollMilliseconds) <= 0) continue;
    const ssize_t size = read(file_.get(), bytes.data(), bytes.size());
    if (size < 0 && (errno == EINTR || errno == EAGAIN)) continue;
    if (size < 0) return SystemError(errno, "cannot be read");
    bytes.resize(size);
    return bytes;
  }
  return absl::CancelledError("interrupted");
}

}  // namespace cistern
