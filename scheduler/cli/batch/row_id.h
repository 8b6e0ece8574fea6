// The `id` of an output row, which is all the state that resuming needs. It is a stored format:
//
//   batch_req_1 SEED MODEL DEFAULTS ROW
//
// without the spaces, where 1 is the version and the rest have 16, 8, 8 and 16 hex digits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "scheduler/cli/batch/row.h"

namespace cistern {

inline constexpr std::string_view kRowIdPrefix = "batch_req_1";

// What all the rows of one job share.
struct JobStamp {
  static JobStamp Of(std::string_view model_fingerprint, const RowDefaults& defaults);

  uint64_t seed = 0;
  uint32_t model = 0;
  uint32_t defaults = 0;
};

struct RowId {
  static std::optional<RowId> Parse(std::string_view text);
  std::string ToString() const;

  JobStamp job;
  uint64_t row_digest = 0;
};

}  // namespace cistern
