#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "common/status.h"
#include "scheduler/hub/hub_options.h"

namespace cistern {

// Decides whether weights are worth downloading. `folder` has the settings and the tokenizer, and
// `checkpoint_bytes` is the size of the files of weights.
using CheckBeforeWeights =
    std::function<absl::Status(const std::filesystem::path& folder, int64_t checkpoint_bytes)>;

// Returns the folder that holds a model. A local folder is returned as it is. A hub id, such as
// "owner/name", gives a snapshot of one commit in the cache that huggingface_hub also uses, after
// downloading what it lacks. If that fails, a complete snapshot serves instead. `check` is called
// only if there are weights to download, and its failure is returned as it is.
//
// Blocks until it is done. Any number of processes may share the cache, and one that is killed
// leaves a partial file for the next to resume.
absl::StatusOr<std::filesystem::path> ResolveModel(const std::string& folder_or_id,
                                                   const HubOptions& options,
                                                   const CheckBeforeWeights& check = {});

}  // namespace cistern
