// What every checkpoint format says about a tensor.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "common/storage_format.h"

namespace cistern {

// Row-major, little-endian and wholly inside its file. If `format` is set, `size_bytes` is what the
// shape needs. Two tensors may share bytes.
struct StoredTensor {
  std::string dtype_name;               // As the file spells it.
  std::optional<StorageFormat> format;  // Unset for a type that Cistern does not compute with.
  std::vector<int64_t> shape;
  int64_t offset_bytes = 0;  // From the start of the file.
  int64_t size_bytes = 0;
};

// The tensors of one file, by name.
using StoredTensors = std::map<std::string, StoredTensor>;

// Fails if a file that begins so is what Git checks out in place of a large one.
absl::Status RefuseLfsPointer(std::string_view file_start);

// A name from a model's files, made safe for a one-line message.
std::string Printable(const std::string& name);

}  // namespace cistern
