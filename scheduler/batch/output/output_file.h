#pragma once

#include <sys/stat.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "common/os/descriptor.h"
#include "common/stable_hash.h"
#include "common/status.h"

namespace cistern {

// A job's output: a stream, or a file that holds only whole rows and so can be resumed.
//
// The file is locked, but a lock keeps out only other jobs, and on some file systems not even
// those. So every call fails if another program has removed, replaced, shortened or extended the
// file, and Finish reads it back to find any other change.
class OutputFile {
 public:
  // "-" is stdout. It creates the file if it is missing, and leaves an existing one unchanged. It
  // refuses the job's own `input`, and a file that another job is writing.
  static absl::StatusOr<OutputFile> Open(const std::string& path, const Descriptor& input);

  OutputFile(OutputFile&&) = default;
  ~OutputFile();  // Removes a file that Open created, unless Begin was called.

  const std::string& name() const { return name_; }
  bool is_file() const { return is_file_; }
  bool is_terminal() const { return isatty(file_.get()) == 1; }

  // Marks the file's first `num_bytes` as rows to keep, without changing the file. It fails if the
  // file has been written to since Open. From now on, a call that reads the file back or waits for
  // a stream's reader fails with CANCELLED once `should_stop` returns true.
  absl::Status Keep(int64_t num_bytes, std::function<bool()> should_stop);

  // Truncates the file to the bytes that were kept.
  absl::Status Begin();

  // A newline ends a row. After an error the file ends with its last whole row.
  absl::Status Write(std::string_view text);

  // Flush writes out the buffer, and syncs about once a second. Sync always does both.
  absl::Status Flush();
  absl::Status Sync();

  // Succeeds only if all that was kept and written is on disk, under the file's name.
  absl::Status Finish();

 private:
  using Clock = std::chrono::steady_clock;

  OutputFile(std::string name, Descriptor file) : name_(std::move(name)), file_(std::move(file)) {}

  static absl::StatusOr<OutputFile> OpenUnlocked(const std::string& path, const Descriptor& input);
  bool is_regular() const { return S_ISREG(opened_.st_mode); }
  absl::Status CheckUnchanged() const;
  absl::Status ChangedByOthers(std::string_view how) const;
  absl::StatusOr<StableHash> HashOfStart(int64_t num_bytes) const;
  absl::Status SyncToDisk();
  void TruncateTo(int64_t size_bytes);
  absl::Status WriteBuffer();
  absl::StatusOr<size_t> WriteSome(std::string_view text) const;
  absl::Status CountWritten(std::string_view text);

  std::string name_;
  Descriptor file_;
  struct stat opened_{};
  bool is_file_ = false;  // A regular file, and not stdout, as other programs may share that.
  bool remove_on_close_ = false;
  std::function<bool()> should_stop_;

  std::string buffer_;
  int64_t size_bytes_ = 0;
  StableHash hash_;               // Of the first size_bytes_ of the file.
  int64_t whole_rows_bytes_ = 0;  // Where the last whole row ends.
  int64_t synced_bytes_ = 0;      // Where the last row that is known to be on disk ends.
  Clock::time_point synced_at_ = Clock::now();
};

}  // namespace cistern
