// Tells a fault of the whole job from a fault of one row. An error row counts as done when a job is
// resumed, so a fault that the command can mend must stop the job instead of making such rows.
#pragma once

#include <cstdint>
#include <string>

#include "common/status.h"
#include "scheduler/batch/input/row.h"
#include "scheduler/batch/runner.h"

namespace cistern {

// What a job's successful rows have shown, over all of its runs.
struct Successes {
  void Add(const Row& row) {
    any = true;
    if (!row.model.empty()) model = row.model;
  }

  bool any = false;
  std::string model;  // As the last row that had one named it.
};

// For a row that has its answer. Returns INVALID_ARGUMENT, with the remedy, if the row has an error
// that is not its own fault.
absl::Status CheckForJobFault(const Row& row, const Successes& earlier, const Runner::Model& model);

// One row can make logits overflow or kill the workers. When many in a row do, the model or the
// machine is at fault.
bool HasServerError(const Row& row);
absl::Status CheckServerErrors(const Row& first, int64_t num_consecutive);

}  // namespace cistern
