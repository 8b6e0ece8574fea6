#pragma once

#include <cstdint>
#include <optional>
#include <streambuf>

#include "scheduler/batch/output/row_id.h"

namespace cistern {

// What resuming needs to know about a line of existing output.
struct OutputLine {
  std::optional<RowId> id;  // Set if the line is a job's whole row, even a reformatted one.
  bool failed = false;      // That row is an error row.
  bool is_object = false;
  // These two are also true for a line of zero bytes. After a power cut, data that never reached
  // the disk can read as zeros.
  bool starts_as_a_row = false;
  bool starts_as_an_object = false;
  bool is_blank = false;
  bool has_newline = false;
  int64_t num_bytes = 0;
};

// Reads the next line as a stream, so its memory is bounded by the line's longest string.
OutputLine ReadOutputLine(std::streambuf& file);

}  // namespace cistern
