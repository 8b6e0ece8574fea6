// Tells a fault of the whole job from a fault of one row. An error row counts as done when a job is
// resumed, so a fault that the user can fix with a flag must stop the job and write no error row.
#pragma once

#include <cstdint>
#include <string>

#include "common/status.h"
#include "scheduler/batch/input/row.h"
#include "scheduler/batch/runner.h"

namespace cistern {

// Whether any row of a job has succeeded, in this run or an earlier one.
struct SuccessHistory {
  void Add(const Row& row) {
    any = true;
    if (!row.model.empty()) model = row.model;
  }

  bool any = false;
  std::string model;  // The `model` field of the last successful row that had one.
};

// Takes a row that has been answered. Returns INVALID_ARGUMENT, with the remedy, if the row has an
// error that is not its own fault.
absl::Status CheckForJobFault(const Row& row, const SuccessHistory& earlier,
                              const Runner::Model& model);

// One row can make logits overflow or kill the workers. When many consecutive rows do, the model
// or the machine is at fault.
bool HasServerError(const Row& row);
absl::Status CheckServerErrors(const Row& first, int64_t num_consecutive);

}  // namespace cistern
