#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "common/status.h"
#include "scheduler/text/tokenizer/files/tokenizer_file.h"

namespace cistern::tokenizer {

// Converts a folder's vocab.json and merges.txt to the tokenizer.json that transformers would make
// of them. Adds the default special tokens of their tokenizer class to `files`, which
// declared_tokens.h describes.
absl::StatusOr<TokenizerFile> ReadVocabFiles(const std::filesystem::path& dir,
                                             nlohmann::json& files);

}  // namespace cistern::tokenizer
