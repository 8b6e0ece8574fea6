#pragma once

#include <array>

namespace cistern {

// What transformers calls the files of a checkpoint in one format.
struct CheckpointNames {
  const char* single_file;
  const char* index;  // Of a checkpoint in shards.
};

inline constexpr CheckpointNames kSafetensorsNames = {"model.safetensors",
                                                      "model.safetensors.index.json"};
inline constexpr CheckpointNames kTorchNames = {"pytorch_model.bin",
                                                "pytorch_model.bin.index.json"};

// Of the formats that a model has, only the first is read or downloaded.
inline constexpr std::array kCheckpointNames = {&kSafetensorsNames, &kTorchNames};

}  // namespace cistern
