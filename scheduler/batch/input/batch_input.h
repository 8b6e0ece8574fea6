#pragma once

#include <sys/stat.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "common/os/descriptor.h"
#include "common/status.h"
#include "scheduler/batch/input/block_checksums.h"
#include "scheduler/batch/input/row_splitter.h"

namespace cistern {

// The file or pipe that a job's rows come from. Every error message starts with its name. A file
// may grow or be removed while the job runs, and any other change to its bytes is an error.
//
// A pipe is read once. A file is read three times: by Open, to count its rows and record its
// checksums; by Next; and by HasMoreRows at the end, to confirm that it has not changed.
//
// One thread at a time may use it, except that another may call CheckUnchanged.
class BatchInput {
 public:
  // "-" is stdin. Without a `format`, the name's extension decides. `encoding` is as for
  // TextSource::Open. A mistake in the structure of a file is found here, before any row is run.
  static absl::StatusOr<std::unique_ptr<BatchInput>> Open(const std::string& path,
                                                          std::optional<InputFormat> format,
                                                          std::string_view encoding);

  const std::string& name() const { return name_; }
  const Descriptor& file() const { return file_; }
  bool is_file() const { return is_file_; }
  InputFormat format() const { return format_; }
  std::optional<int64_t> num_rows() const { return num_rows_; }  // Unknown for a pipe.
  bool is_json_read_as_text() const { return rows_->is_json_read_as_text(); }

  // Like RowSplitter::Next. It fails with CANCELLED soon after `should_stop` returns true.
  absl::StatusOr<std::optional<RowText>> Next(int64_t max_bytes,
                                              const std::function<bool()>& should_stop);

  // Whether Next may return another row, such as an appended one. Before it returns false for a
  // file, it checks that the file still holds the rows that Next has returned.
  absl::StatusOr<bool> HasMoreRows();

  // Finds most changes to a file soon after they happen. It is cheap enough to call in a loop.
  absl::Status CheckUnchanged();

  // Goes back to the first row of a file.
  absl::Status Rewind();

 private:
  using Clock = std::chrono::steady_clock;
  using NewBytes = BlockChecksums::NewBytes;
  enum class Reread : uint8_t { kIfModified, kAlways };

  BatchInput(const std::string& path, InputFormat format, std::string_view encoding);

  absl::Status StartReading();
  absl::Status CountRows();
  absl::Status RestartFile(NewBytes new_bytes);
  absl::Status Verify(Reread reread);
  absl::Status FindAppendedRows(Reread reread);
  absl::StatusOr<std::optional<RowText>> NextRow(int64_t max_bytes);
  absl::StatusOr<std::string> ReadPipe() const;

  const bool is_stdin_;
  const std::string name_;
  const InputFormat format_;
  const std::string encoding_;
  bool is_file_ = false;

  std::mutex mutex_;  // Next and CheckUnchanged hold it while they use the members below.
  Descriptor file_;
  std::optional<RowSplitter> rows_;
  const std::function<bool()>* should_stop_ = nullptr;  // Set during Next.
  bool has_ended_ = false;

  // These are used only for a file.
  std::optional<BlockChecksums> checksums_;
  struct stat verified_version_{};
  Clock::time_point next_check_at_;
  std::optional<int64_t> num_rows_;
  int64_t num_rows_read_ = 0;
  uint64_t last_row_digest_ = 0;
};

}  // namespace cistern
