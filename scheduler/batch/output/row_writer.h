#pragma once

#include "scheduler/batch/output/output_file.h"
#include "scheduler/batch/output/row_id.h"
#include "scheduler/batch/runner.h"

namespace cistern {

// Writes a row of OpenAI's batch output: the row's error if it has one, or else the attempt's
// reply.
absl::Status WriteRow(const Row& row, const JobStamp& job, Attempt* attempt, OutputFile& output);

}  // namespace cistern
