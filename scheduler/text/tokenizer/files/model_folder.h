// The entry point of files/, which turns a model's files into Stages. There are four formats:
//
//   tokenizer.json             tokenizer_file parses it, and json_stages builds the stages.
//   vocab.json and merges.txt  vocab_files converts them to the form of a tokenizer.json.
//   tokenizer.model            sentencepiece_file parses it, and sentencepiece_stages builds them.
//   a GGUF file                gguf_tokens reads its tokens, and gguf_stages builds the stages.
//
// declared_tokens and sentencepiece_settings read the settings files, such as
// tokenizer_config.json, that can come with them.
#pragma once

#include <filesystem>

#include "common/status.h"
#include "scheduler/text/tokenizer/stages.h"

namespace cistern::tokenizer {

// Tokenizer::LoadFolder describes the arguments and the errors.
absl::StatusOr<Stages> ReadStages(const std::filesystem::path& dir, int model_vocab_size);

}  // namespace cistern::tokenizer
