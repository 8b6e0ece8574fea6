#pragma once

#include "common/model/gguf/gguf_file.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/stages.h"

namespace cistern::tokenizer {

// Rebuilds the tokenizer that a GGUF file's tokenizer.ggml.* keys were converted from: byte-level
// BPE ("gpt2") or SentencePiece ("llama"). An error names the file.
absl::StatusOr<Stages> StagesFromGguf(const GgufFile& file, int model_vocab_size);

// Whether that tokenizer puts BOS before a prompt, if it has such a token.
absl::StatusOr<bool> GgufAddsBos(const GgufFile& file);

}  // namespace cistern::tokenizer
