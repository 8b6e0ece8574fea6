#pragma once

#include <cstdint>
#include <optional>
#include <streambuf>

#include "scheduler/batch/output/row_id.h"

namespace cistern {

// What resuming needs to know of a line of existing output.
struct OutputLine {
  std::optional<RowId> id;  // Set if it is all of a row that a job wrote, perhaps reformatted.
  bool failed = false;      // That row is an error row.
  bool is_object = false;
  // Each of these is also true of zeros, as which bytes read that a loss of power kept from the
  // disk.
  bool starts_as_a_row = false;
  bool starts_as_an_object = false;
  bool is_blank = false;
  bool has_newline = false;
  int64_t num_bytes = 0;
};

// Holds no more of the line at once than its longest string.
OutputLine ReadOutputLine(std::streambuf& file);

}  // namespace cistern
