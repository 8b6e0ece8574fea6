#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace cistern {

inline constexpr size_t kMaxKeyBytes = 1024;
inline constexpr size_t kMaxKeysInFile = 10'000;

// No error from either function quotes a key.

// Whether a header can carry it.
absl::Status CheckKey(std::string_view key);

// A key a line, and at least one. Blank lines, lines that start with #, and the space around a key
// are left out.
absl::StatusOr<std::vector<std::string>> ReadKeyFile(const std::string& path);

}  // namespace cistern
