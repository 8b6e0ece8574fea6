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
  int64_t num_bytes = 0;       // Of those rows. What follows is to be dropped.
  bool lacks_newline = false;  // The last row is whole but for that.
  std::optional<JobStamp> stamp;
  Successes successes;
};

// What is known of a job before its model has loaded.
struct ResumingJob {
  std::string model_fingerprint;
  RowDefaults defaults;
  bool seed_is_given = false;  // If not, the output's own is used.
};

// Checks each whole row of the output at `path` against the next of `rows`, and leaves that at the
// first which is still to be run. It changes nothing, and refuses output that `job` would not have
// written.
absl::StatusOr<EarlierWork> FindEarlierWork(const std::string& path, RowReader& rows,
                                            const ResumingJob& job,
                                            const std::function<bool()>& should_stop);

// The rest of that check for a stamp of version 2, once the model has loaded.
absl::Status CheckIdentity(const std::string& path, const JobStamp& found,
                           std::string_view model_identity);

}  // namespace cistern
