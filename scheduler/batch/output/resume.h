#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/batch/input/row_reader.h"
#include "scheduler/batch/job_fault.h"
#include "scheduler/batch/output/row_id.h"

namespace cistern {

// What earlier runs of a job have left in its output.
struct EarlierWork {
  int64_t num_rows = 0;
  int64_t num_failed = 0;
  int64_t num_bytes = 0;       // The size of those rows. Any bytes after them will be dropped.
  bool lacks_newline = false;  // The last row is whole, except for its newline.
  std::string mended_item;     // The location of the first item that was edited after it failed.
  std::optional<JobStamp> stamp;
  SuccessHistory successes;
};

// What is known about a job before its model has loaded.
struct ResumingJob {
  std::string model_fingerprint;
  RowDefaults defaults;
  bool seed_is_given = false;  // If not, the seed stored in the output is used.
};

// Checks each whole row of the output at `path` against the matching row of the input, and leaves
// `rows` at the first row that has no answer. It refuses output that `job` would not have written,
// and never changes the file.
absl::StatusOr<EarlierWork> FindEarlierWork(const std::string& path, RowReader& rows,
                                            const ResumingJob& job,
                                            const std::function<bool()>& should_stop);

// Completes that check for a stamp of version 2. The model's identity is known only once its
// weights have loaded.
absl::Status CheckIdentity(const std::string& path, const JobStamp& found,
                           std::string_view model_identity);

}  // namespace cistern
