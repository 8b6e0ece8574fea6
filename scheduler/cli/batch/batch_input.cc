#include "scheduler/cli/batch/batch_input.h"

#include <absl/strings/match.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <cerrno>

#include "common/units.h"

namespace cistern {
namespace {

constexpr size_t kReadBytes = 64 * kKiB;
constexpr int kStopPollMilliseconds = 100;

}  // namespace

absl::StatusOr<std::unique_ptr<BatchInput>> BatchInput::Open(const std::string& path,
                                                             std::optional<InputFormat> format) {
  const std::string name = path == "-" ? "stdin" : path;
  Descriptor file(path == "-" ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                              : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return SystemError(errno, name);
  std::unique_ptr<BatchInput> input(new BatchInput(name, std::move(file)));
  const bool is_text = absl::EndsWithIgnoreCase(path, ".txt");
  RETURN_IF_ERROR(WithContext(
      input->Begin(format.value_or(is_text ? InputFormat::kText : InputFormat::kJson)), name));
  return input;
}

absl::Status BatchInput::Begin(InputFormat format) {
  const auto read = [this] { return Read(); };
  if (struct stat about{}; fstat(file_.get(), &about) == 0 && S_ISREG(about.st_mode)) {
    const off_t start = lseek(file_.get(), 0, SEEK_CUR);
    ASSIGN_OR_RETURN(RowSplitter rows, RowSplitter::Open(read, format));
    for (num_rows_ = 0;; ++*num_rows_) {
      ASSIGN_OR_RETURN(const std::optional<RowText> row, rows.Next(/*max_bytes=*/0));
      if (!row) break;
    }
    lseek(file_.get(), start, SEEK_SET);
  }
  ASSIGN_OR_RETURN(rows_, RowSplitter::Open(read, format));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<RowText>> BatchInput::Next(int64_t max_bytes,
                                                        const std::function<bool()>& should_stop) {
  should_stop_ = &should_stop;
  absl::StatusOr<std::optional<RowText>> row = rows_->Next(max_bytes);
  should_stop_ = nullptr;
  if (!row.ok()) return WithContext(row.status(), name_);
  return row;
}

absl::StatusOr<std::string> BatchInput::Read() const {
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
