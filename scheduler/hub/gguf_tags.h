// Picks one GGUF model from a repository that has several, by a tag such as "Q4_K_M".
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace cistern {

// Whether these files have GGUF models and no other weights.
bool HasOnlyGgufWeights(std::span<const std::string> names);

// Returns the paths of the model's parts, in order, whether or not all are among `names`. Case is
// ignored. A tag matches whole words of a path, so "Q4_K" does not match "model-Q4_K_M.gguf". An
// empty tag takes the only model. If none or several match, NOT_FOUND says what could be chosen.
// `source_name` is "the model" or "the cache", for messages.
absl::StatusOr<std::vector<std::string>> ChooseGgufFiles(std::span<const std::string> names,
                                                         const std::string& tag,
                                                         std::string_view source_name);

}  // namespace cistern
