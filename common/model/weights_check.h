#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "common/model/files_stamp.h"
#include "common/model/weight_digest.h"
#include "common/status.h"

namespace cistern {

// What a rank says of the weights that it holds.
struct LoadReport {
  WeightDigest digest;
  uint64_t files_stamp = kNoStamp;  // Also kNoStamp if the files changed while it read them.
};

// Holds a server's ranks to one model: at first that in the scheduler's folder, and from then on
// what they loaded the first time. Not thread-safe.
class WeightsCheck {
 public:
  // Must be made before any rank reads the model.
  WeightsCheck(std::filesystem::path model_dir, int num_ranks);

  // DATA_LOSS if the rank has other weights. The first time, a rank that read the scheduler's own
  // files, unchanged, is right by definition. For any other, this reads the rank's slice of them.
  absl::Status Check(int rank, const LoadReport& report,
                     absl::FunctionRef<absl::Status()> check_stop);

  // By rank. Each is set once that rank has passed.
  const std::vector<std::optional<WeightDigest>>& expected() const { return expected_; }

  // Of the whole model, once every rank has passed.
  uint64_t model_digest() const;

 private:
  const std::filesystem::path model_dir_;
  const uint64_t files_stamp_;
  std::vector<std::optional<WeightDigest>> expected_;
};

}  // namespace cistern
