// Which of a repository's files the loaders read. Of two that do the same job, one is taken.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/hub/names.h"

namespace cistern {

// Each is used if the model has it. An adapter's settings make the loader refuse the folder.
inline constexpr std::array kOptionalFiles = {kAdapterFile,
                                              "generation_config.json",
                                              "tokenizer_config.json",
                                              "special_tokens_map.json",
                                              "added_tokens.json",
                                              "chat_template.jinja"};

// Goes through the files that a model needs, on the hub or in the cache. One that is needed and
// missing is NOT_FOUND.
struct ModelFiles {
  using Question = std::function<absl::StatusOr<bool>(const std::string& name)>;

  // All but the weights.
  absl::Status GatherSettings(bool needs_tokenizer) const;

  // The names of the files of weights. Only an index of shards is gathered.
  absl::StatusOr<std::set<std::string>> FindWeights() const;

  absl::Status Gather(const std::set<std::string>& names) const;

  std::filesystem::path snapshot;
  Question exists;
  Question provide;        // Makes sure that the snapshot has the file, if it exists.
  std::string_view owner;  // Of the files, for messages.
};

}  // namespace cistern
