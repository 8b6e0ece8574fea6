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

// Where a job's rows go: a file, which is kept to whole rows and can be resumed, or a stream.
//
// A lock stops only other jobs, and on some file systems not even those. So every call fails if
// another program has removed, replaced, shortened or extended the file, and Finish reads it back.
class OutputFile {
 public:
  // "-" is stdout. It creates a missing file and changes no other. It refuses the job's own
  // `input`, and a file that another job is writing.
  static absl::StatusOr<OutputFile> Open(const std::string& path, const Descriptor& input);

  OutputFile(OutputFile&&) = default;
  ~OutputFile();  // Removes a file that Open made, unless the job has begun.

  const std::string& name() const { return name_; }
  bool is_file() const { return is_file_; }
  bool is_terminal() const { return isatty(file_.get()) == 1; }

  // Takes the file's first `num_bytes` as the job's own, and changes nothing. It fails if the file
  // has been written to since Open. Once `should_stop` returns true, reading the file back and
  // waiting for a stream's reader are given up on.
  absl::Status Keep(int64_t num_bytes, std::function<bool()> should_stop);

  // Drops all that was not kept.
  absl::Status Begin();

  // A newline ends a row. After an error the file ends with its last whole one.
  absl::Status Write(std::string_view text);

  // Hands the system what has been written, and has it put on disk if that is due.
  absl::Status Flush();
  absl::Status Sync();

  // Succeeds only if all that was kept and written is on disk, under the file's name.
  absl::Status Finish();

 private:
  using Clock = std::chrono::steady_clock;

  OutputFile(std::string name, Descriptor file) : name_(std::move(name)), file_(std::move(file)) {}

  static absl::StatusOr<OutputFile> OpenUnlocked(const std::string& path, const Descriptor& input);
  bool is_regular() const { return S_ISREG(opened_.st_mode); }
  absl::Status CheckUntouched() const;
  absl::Status Touched(std::string_view how) const;
  absl::StatusOr<StableHash> HashOfStart(int64_t num_bytes) const;
  absl::Status PutOnDisk();
  void CutBackTo(int64_t size_bytes);
  absl::Status WriteBuffer();
  absl::StatusOr<size_t> WriteSome(std::string_view text) const;
  absl::Status CountWritten(std::string_view text);

  std::string name_;
  Descriptor file_;
  struct stat opened_{};
  bool is_file_ = false;  // Regular, and not stdout, which is shared even if it goes to a file.
  bool is_unused_ = false;
  std::function<bool()> should_stop_;

  std::string buffer_;
  int64_t size_bytes_ = 0;
  StableHash hash_;           // Of those bytes.
  int64_t whole_bytes_ = 0;   // Up to the end of the last whole row.
  int64_t synced_bytes_ = 0;  // Up to the end of the last whole row that is known to be on disk.
  Clock::time_point synced_at_ = Clock::now();
};

}  // namespace cistern
