// The files of a GGUF model, which is one file or is split into several.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/gguf/gguf_file.h"
#include "common/status.h"

namespace cistern {

// How much of each file must be there.
enum class GgufExtent : uint8_t { kHeaders, kWhole };

struct GgufParts {
  struct Entry {
    int file = 0;  // An index into `files`.
    GgufTensor tensor;
  };

  // Checks that the parts belong together, and that none is missing.
  static absl::StatusOr<GgufParts> Open(const std::filesystem::path& first, GgufExtent extent);

  const GgufFile& first() const { return files.front(); }  // It has the metadata.
  std::vector<std::filesystem::path> Paths() const;

  // "FILE: tensor NAME", to start a message about one of `tensors`.
  std::string Describe(const std::string& name) const;

  // Fails if no part has the tensor.
  absl::StatusOr<const Entry*> Get(const std::string& name) const;

  GgufExtent extent = GgufExtent::kWhole;
  std::vector<GgufFile> files;
  std::map<std::string, Entry, std::less<>> tensors;
};

}  // namespace cistern
