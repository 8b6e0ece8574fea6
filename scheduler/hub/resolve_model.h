#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "common/status.h"
#include "scheduler/hub/hub_options.h"

namespace cistern {

// Decides whether weights are worth downloading. `model` has the settings and the tokenizer: it is
// a folder, or the header of a GGUF file. `checkpoint_bytes` is the size of the files of weights.
using CheckBeforeWeights =
    std::function<absl::Status(const std::filesystem::path& model, int64_t checkpoint_bytes)>;

struct ResolvedModel {
  std::filesystem::path path;  // A folder, or the first file of a GGUF model.

  // Whether that file and its other parts end after their headers. Only if the options ask for no
  // weights.
  bool has_only_headers = false;
};

// Finds a model's files. A local folder or GGUF file is returned as it is. A hub id, such as
// "owner/name" or "owner/name:Q4_K_M", is looked up at one commit in the cache that huggingface_hub
// also uses, after downloading what that lacks. If the download fails, a complete cached copy
// serves instead. `check` is called only if there are weights to download, and its failure is
// returned as it is.
//
// Blocks until it is done. Any number of processes may share the cache, and one that is killed
// leaves a partial file for the next to resume.
absl::StatusOr<ResolvedModel> ResolveModel(const std::string& path_or_id, const HubOptions& options,
                                           const CheckBeforeWeights& check = {});

}  // namespace cistern
