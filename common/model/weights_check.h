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

// A rank's report on the weights that it loaded.
struct LoadReport {
  WeightDigest digest;
  uint64_t files_stamp = kNoStamp;  // Also kNoStamp if the files changed while it read them.
};

// Checks that all of a server's ranks load the same model. A rank's first load must match the
// scheduler's model folder, and each later load must match the rank's first. Not thread-safe.
class WeightsCheck {
 public:
  // Must be made before any rank reads the model.
  WeightsCheck(std::filesystem::path model_dir, int num_ranks);

  // DATA_LOSS if the rank has other weights. On a first load, a rank that read the scheduler's own
  // files, unchanged, passes at once. For any other rank, this hashes the rank's slice of those
  // files.
  absl::Status Check(int rank, const LoadReport& report,
                     absl::FunctionRef<absl::Status()> check_stop);

  // By rank. Each is set once that rank has passed.
  const std::vector<std::optional<WeightDigest>>& expected() const { return expected_; }

  // The digest of the whole model, once every rank has passed.
  uint64_t model_digest() const;

 private:
  const std::filesystem::path model_dir_;
  const uint64_t files_stamp_;
  std::vector<std::optional<WeightDigest>> expected_;
};

}  // namespace cistern
