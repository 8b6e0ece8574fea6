// Which of a repository's files the loaders need. Where two files are alternatives, such as two
// formats of the weights, only the preferred one is fetched.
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

// Each is fetched if the model has it. adapter_config.json is fetched so that the loader can
// recognise an adapter and refuse it.
inline constexpr std::array kOptionalFiles = {
    kAdapterFile,        "generation_config.json", "quantize_config.json",
    "quant_config.json", "tokenizer_config.json",  "special_tokens_map.json",
    "added_tokens.json", "chat_template.jinja"};

// Walks the files that a model needs. The two callbacks decide whether that means downloading them
// or only checking the cache. A required file that is missing is NOT_FOUND.
struct ModelFiles {
  using Lookup = std::function<absl::StatusOr<bool>(const std::string& name)>;

  // Fetches every file but the weights.
  absl::Status FetchSettings(bool needs_tokenizer) const;

  // Returns the names of the weight files. Fetches only the index of shards, if there is one.
  absl::StatusOr<std::set<std::string>> FindWeights() const;

  absl::Status Fetch(const std::set<std::string>& names) const;

  std::filesystem::path snapshot;
  Lookup exists;
  Lookup fetch;                  // Makes sure that the snapshot has the file, if it exists.
  std::string_view source_name;  // "the model" or "the cache", for messages.
};

}  // namespace cistern
