// The file formats that a checkpoint may be in. A new one is a reader in this folder and an entry
// in kFileFormats.
#pragma once

#include <array>
#include <filesystem>

#include "common/model/formats/safetensors.h"
#include "common/model/formats/torch_file.h"

namespace cistern {

// Lists the tensors in one file.
using FileReader = absl::StatusOr<StoredTensors> (&)(const std::filesystem::path& path);

// The file names are those that transformers uses.
struct FileFormat {
  const char* single_file;
  const char* index;  // Of a checkpoint in shards.
  FileReader read;
};

inline constexpr FileFormat kSafetensorsFormat = {
    "model.safetensors", "model.safetensors.index.json", ReadSafetensorsHeader};
inline constexpr FileFormat kTorchFormat = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                            ReadTorchFile};

// Of the formats that a model has, only the first is read or downloaded.
inline constexpr std::array kFileFormats = {&kSafetensorsFormat, &kTorchFormat};

}  // namespace cistern
