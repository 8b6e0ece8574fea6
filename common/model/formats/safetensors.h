// The header of a safetensors file: eight bytes of length, then JSON that says where each tensor is
// in the data that follows.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "common/model/formats/stored_tensor.h"
#include "common/status.h"

namespace cistern {

// `file_start` is the beginning, through the header at least, of a file of `file_bytes`.
absl::StatusOr<StoredTensors> ParseSafetensorsHeader(std::string_view file_start,
                                                     int64_t file_bytes);

// Reads none of the data. An error names the path.
absl::StatusOr<StoredTensors> ReadSafetensorsHeader(const std::filesystem::path& path);

}  // namespace cistern
