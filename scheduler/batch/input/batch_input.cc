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

// The pause after a check grows with the time that the check took. Otherwise a large file that is
// constantly appended to would be read again without a break.
constexpr std::chrono::milliseconds kShortestCheckPause(50);
constexpr int kPausePerCheckTime = 20;

}  // namespace

BatchInput::BatchInput(const std::string& path, InputFormat format, std::string_view encoding)
    : is_stdin_(path == "-"),
      name_(is_stdin_ ? "stdin" : path),
      format_(format),
      encoding_(encoding) {}

absl::StatusOr<std::unique_ptr<BatchInput>> BatchInput::Open(const std::string& path,
                                                             std::optional<InputFormat> format,
                                                             std::string_view encoding) {
  const bool is_text = absl::EndsWithIgnoreCase(path, ".txt");
  std::unique_ptr<BatchInput> input(new BatchInput(
      path, format.value_or(is_text ? InputFormat::kText : InputFormat::kJson), encoding));
  input->file_ = Descriptor(input->is_stdin_ ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                             : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!input->file_.valid()) return SystemError(errno, input->name_);
  RETURN_IF_ERROR(WithContext(input->StartReading(), input->name_));
  return input;
}

absl::Status BatchInput::StartReading() {
  is_file_ = fstat(file_.get(), &verified_version_) == 0 && S_ISREG(verified_version_.st_mode);
  if (!is_file_) {
    ASSIGN_OR_RETURN(rows_, RowSplitter::Open([this] { return ReadPipe(); }, format_, encoding_));
    return absl::OkStatus();
  }
  // A file on stdin may have been partly read already.
  ASSIGN_OR_RETURN(checksums_, BlockChecksums::Create(lseek(file_.get(), 0, SEEK_CUR)));
  RETURN_IF_ERROR(CountRows());
  return RestartFile(NewBytes::kIgnore);
}

// Reads the whole file, and records the checksums of the bytes that are new.
absl::Status BatchInput::CountRows() {
  RETURN_IF_ERROR(RestartFile(NewBytes::kRecord));
  while (!has_ended_) RETURN_IF_ERROR(NextRow(/*max_bytes=*/0).status());
  num_rows_ = num_rows_read_;
  return absl::OkStatus();
}

absl::Status BatchInput::RestartFile(NewBytes new_bytes) {
  const auto read = [this, new_bytes, index = int64_t{0}]() mutable {
    return checksums_->ReadBlock(file_, index++, new_bytes);
  };
  ASSIGN_OR_RETURN(rows_, RowSplitter::Open(read, format_, encoding_));
  num_rows_read_ = 0;
  last_row_digest_ = 0;
  has_ended_ = false;
  return absl::OkStatus();
}

// Opens the path again, because an editor saves by replacing the file with a new one.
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

absl::Status BatchInput::FindAppendedRows(Reread reread) {
  RETURN_IF_ERROR(Verify(reread));
  if (verified_version_.st_size <= checksums_->end_bytes()) return absl::OkStatus();
  const int64_t num_returned = num_rows_read_;
  const uint64_t last_digest = last_row_digest_;
  RETURN_IF_ERROR(CountRows());
  RETURN_IF_ERROR(RestartFile(NewBytes::kIgnore));
  while (num_rows_read_ < num_returned && !has_ended_) {
    RETURN_IF_ERROR(NextRow(/*max_bytes=*/0).status());
  }
  if (last_row_digest_ == last_digest) return absl::OkStatus();
  return absl::DataLossError(
      fmt::format("the input's row {} was still being written when the job ran it", num_returned));
}

absl::StatusOr<std::optional<RowText>> BatchInput::Next(int64_t max_bytes,
                                                        const std::function<bool()>& should_stop) {
  const std::scoped_lock lock(mutex_);
  // If the file was still being written when it was opened, its last row may have been incomplete.
  if (num_rows_ == num_rows_read_ + 1) {
    RETURN_IF_ERROR(WithContext(FindAppendedRows(Reread::kIfModified), name_));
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
    num_rows_read_ = row->number;
    last_row_digest_ = row->digest;
  }
  return row;
}

absl::StatusOr<bool> BatchInput::HasMoreRows() {
  if (!is_file_) return !has_ended_;
  if (num_rows_ == num_rows_read_) {
    RETURN_IF_ERROR(WithContext(FindAppendedRows(Reread::kAlways), name_));
  }
  return num_rows_ != num_rows_read_;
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

absl::Status BatchInput::Rewind() { return WithContext(RestartFile(NewBytes::kIgnore), name_); }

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
