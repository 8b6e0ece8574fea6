#pragma once

#include <cstdint>
#include <filesystem>

#include "common/model/checkpoint.h"
#include "common/status.h"

namespace cistern {

// Tells apart models that were mixed up by mistake, such as two fine-tunes of one base, without
// reading them: a hash of config.json, or of a GGUF file's settings, and of each tensor's name,
// shape, type and a few KiB of its bytes. It does not depend on the folder, or on how the tensors
// are divided among files. Only a WeightDigest shows that two models are the same. The output of
// older batch jobs depends on this value, which must stay the same for any model that a release has
// run.
absl::StatusOr<uint64_t> FingerprintOf(const std::filesystem::path& dir, const ModelLayout& model);

}  // namespace cistern
