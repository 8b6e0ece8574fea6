#pragma once

#include <sys/stat.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/os/descriptor.h"
#include "common/status.h"
#include "scheduler/batch/input/block_checksums.h"
#include "scheduler/batch/input/row_splitter.h"

namespace cistern {

// The file or pipe that a job's rows come from. Every error names it. A file may grow or be removed
// while it is read, and any other change to its bytes is an error.
//
// One thread at a time may use it, except that another may call CheckUnchanged.
class BatchInput {
 public:
  // "-" is stdin. Without a `format`, the name's extension decides. A file is read through once, to
  // count its rows, so a fault in its structure is found before any work.
  static absl::StatusOr<std::unique_ptr<BatchInput>> Open(const std::string& path,
                                                          std::optional<InputFormat> format);

  const std::string& name() const { return name_; }
  const Descriptor& file() const { return file_; }
  bool is_file() const { return is_file_; }
  InputFormat format() const { return format_; }
  std::optional<int64_t> num_rows() const { return num_rows_; }  // Unknown for a pipe.
  bool is_json_read_as_text() const { return rows_->is_json_read_as_text(); }

  // As RowSplitter::Next. It gives up with CANCELLED soon after `should_stop` returns true.
  absl::StatusOr<std::optional<RowText>> Next(int64_t max_bytes,
                                              const std::function<bool()>& should_stop);

  // Whether Next may have another row, perhaps an appended one. Before it says no, it reads a file
  // again to make sure that it still holds the rows that were given.
  absl::StatusOr<bool> HasMoreRows();

  // Finds most changes to a file soon after they happen. It is cheap enough to call in a loop.
  absl::Status CheckUnchanged();

  // Goes back to the first row of a file.
  absl::Status Rewind();

 private:
  using Clock = std::chrono::steady_clock;
  enum class Reread : uint8_t { kIfModified, kAlways };

  BatchInput(const std::string& path, InputFormat format);

  absl::Status Begin();
  absl::Status ReadThrough();
  absl::Status SeekToRow(int64_t num_skipped);
  absl::Status Verify(Reread reread);
  absl::Status TakeInAppendedRows(Reread reread);
  absl::StatusOr<std::optional<RowText>> NextRow(int64_t max_bytes);
  absl::StatusOr<std::string> ReadPipe() const;

  const bool is_stdin_;
  const std::string name_;
  const InputFormat format_;
  bool is_file_ = false;

  std::mutex mutex_;  // Between Next and CheckUnchanged, for all that follows.
  Descriptor file_;
  std::optional<RowSplitter> rows_;
  const std::function<bool()>* should_stop_ = nullptr;  // During Next.
  bool has_ended_ = false;

  // Only for a file.
  int64_t start_bytes_ = 0;  // Stdin may have been read from already.
  std::optional<BlockChecksums> checksums_;
  struct stat verified_version_{};
  Clock::time_point next_check_at_;
  std::optional<int64_t> num_rows_;
  int64_t num_given_ = 0;
  uint64_t last_given_digest_ = 0;
};

}  // namespace cistern
