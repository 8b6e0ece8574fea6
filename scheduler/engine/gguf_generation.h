#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "common/model/gguf/gguf_file.h"
#include "common/status.h"

namespace cistern {

// A GGUF file's sampling defaults and end tokens, as a generation_config.json would give them. Adds
// a notice for each setting that is not applied.
absl::StatusOr<nlohmann::json> ReadGenerationConfig(const GgufFile& file,
                                                    std::vector<std::string>& notices);

}  // namespace cistern
