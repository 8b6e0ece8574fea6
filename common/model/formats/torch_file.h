// A state dict as torch.save writes it: a zip file with an entry for each storage, and a pickle
// that describes each tensor as a view of one. Nothing in the file is executed.
#pragma once

#include <filesystem>

#include "common/model/formats/stored_tensor.h"
#include "common/status.h"

namespace cistern {

// Reads none of the data. An error names the path.
absl::StatusOr<StoredTensors> ReadTorchFile(const std::filesystem::path& path);

}  // namespace cistern
