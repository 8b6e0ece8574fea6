// Checks a file on disk against the hash that the hub gave for it. As in huggingface_hub, a "blob"
// is a file in the cache that is named by its hash.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "common/status.h"

namespace cistern {

// Passes the whole file to `sink` through a small buffer. An error from `sink` ends the reading.
absl::Status ReadInPieces(const std::filesystem::path& path,
                          const std::function<absl::Status(std::string_view)>& sink);

// `hash` is a SHA-256 or a SHA-1, in hexadecimal.
absl::StatusOr<bool> HasHash(const std::filesystem::path& path, const std::string& hash);

enum class BlobCondition : uint8_t {
  kIntact,
  kEdited,   // Not the hub's bytes, but well-formed: people do change a cached config.json.
  kDamaged,  // Not the hub's bytes, and malformed.
};

// Checks the blob that holds the model's file `name`. To keep start-up quick, weights are hashed
// only if they are malformed. A blob whose name is not a hash counts as intact.
BlobCondition ConditionOf(const std::filesystem::path& blob, const std::string& name);

}  // namespace cistern
