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

// Fails unless a header can carry the key.
absl::Status CheckKey(std::string_view key);

// Reads one key from each line, and needs at least one. Blank lines, lines that start with #, and
// the space around a key are ignored.
absl::StatusOr<std::vector<std::string>> ReadKeyFile(const std::string& path);

}  // namespace cistern
