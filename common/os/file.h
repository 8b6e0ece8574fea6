#pragma once

#include <filesystem>
#include <string>

#include "common/status.h"

namespace cistern {

// Reads a whole file. An error names the path; a missing file is NOT_FOUND.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// For a file that an editor may have saved: drops a byte order mark, and refuses UTF-16 by name.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

}  // namespace cistern
