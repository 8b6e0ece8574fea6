#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "common/status.h"
#include "scheduler/cli/batch/row_id.h"
#include "scheduler/cli/batch/row_reader.h"

namespace cistern {

// What earlier runs of a job have left in its output.
struct EarlierWork {
  int64_t num_rows = 0;
  int64_t num_failed = 0;
  int64_t num_bytes = 0;       // Of those rows. What follows is a torn one.
  bool lacks_newline = false;  // The last row is whole but for that.
  std::optional<uint64_t> job_seed;
};

// Checks each whole row of the output at `path` against the next of `rows`, and leaves that at the
// first which is still to be run. It changes nothing, and refuses output that `job` would not have
// written. The job's seed is compared only if `seed_is_given`.
absl::StatusOr<EarlierWork> FindEarlierWork(const std::string& path, RowReader& rows,
                                            const JobStamp& job, bool seed_is_given,
                                            const std::function<bool()>& should_stop);

}  // namespace cistern
