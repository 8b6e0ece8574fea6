#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "common/status.h"
#include "scheduler/text/tokenizer/files/tokenizer_file.h"

namespace cistern::tokenizer {

// Makes of a folder's vocab.json and merges.txt the tokenizer.json that their class in transformers
// makes. `files` has the settings beside them, each under its name less ".json", and gains the
// named tokens that the class has by default.
absl::StatusOr<TokenizerFile> ReadVocabFiles(const std::filesystem::path& dir,
                                             nlohmann::json& files);

}  // namespace cistern::tokenizer
