// Finds a checkpoint's files in a model's folder and lists their tensors, whatever the format.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/model/formats/stored_tensor.h"
#include "common/status.h"

namespace cistern {

// Every tensor of a checkpoint, whichever file it is in.
struct Catalog {
  struct Entry {
    int file = 0;  // An index into `files`.
    StoredTensor tensor;
  };

  std::filesystem::path source;  // The file that lists them.
  std::vector<std::filesystem::path> files;
  std::map<std::string, Entry> entries;
  std::vector<std::string> notices;  // About files that were passed over.
};

// Whether the folder has weights, or an index of them, in any format.
bool HasCheckpoint(const std::filesystem::path& dir);

// Chooses the files as transformers does. Reads a tensor only if two shards have it. An error is
// one line that names the file.
absl::StatusOr<Catalog> ListTensors(const std::filesystem::path& dir);

// Whether they have the same type, shape and bytes. Reads them through a small buffer.
absl::StatusOr<bool> AreSameTensor(const Catalog& catalog, const Catalog::Entry& first,
                                   const Catalog::Entry& second);

}  // namespace cistern
