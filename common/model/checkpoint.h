#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/model/model_spec.h"
#include "common/model/weight_table.h"
#include "common/status.h"

namespace cistern {

// A model's shape, and the type and place of each of its weights.
struct ModelLayout {
  ModelSpec spec;
  std::vector<Weight> weights;
  std::vector<std::filesystem::path> files;
  std::vector<std::string> notices;  // About what the folder has and the model does not use.

  friend bool operator==(const ModelLayout&, const ModelLayout&) = default;
};

bool AllMatricesAre(StorageFormat format, const ModelLayout& model);
bool HasQuantizedMatrix(const ModelLayout& model);

// Reads the settings and headers of a Hugging Face folder or of a GGUF model (see FindGguf), but no
// weights. Succeeds only if every weight is there in full, with the right shape, and no tensor that
// could change an answer is left over. An error is one line that names the file.
absl::StatusOr<ModelLayout> InspectModel(const std::filesystem::path& dir);

// From config.json alone, taking its word for the matrices' type, or from GGUF headers alone.
// Enough for a memory plan, but not for loading: `files` is empty.
absl::StatusOr<ModelLayout> InspectModelConfig(const std::filesystem::path& dir);

}  // namespace cistern
