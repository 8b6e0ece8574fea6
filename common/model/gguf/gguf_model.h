// A GGUF model as a whole. `first` is the file that FindGguf gives.
#pragma once

#include <filesystem>
#include <string>

#include "common/model/checkpoint.h"
#include "common/model/gguf/gguf_parts.h"
#include "common/status.h"

namespace cistern {

// As InspectModel. From the headers alone, the types and sizes are exact, but `files` is empty.
absl::StatusOr<ModelLayout> InspectGguf(const std::filesystem::path& first, GgufExtent extent);

// The bytes of all that stands for config.json in a model that InspectGguf has accepted. They do
// not depend on how it is split, nor on its name and other such notes.
absl::StatusOr<std::string> SettingsOfGguf(const std::filesystem::path& first,
                                           const ModelSpec& spec);

}  // namespace cistern
