#pragma once

#include <string>

#include "scheduler/engine/request/request_draft.h"
#include "scheduler/engine/served_model.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"

namespace cistern {

// A model whose tokens are bytes, and which ends at a newline.
inline ServedModel ByteModel() {
  return {.vocab_size = 256, .tokenizer = TokenizerRecipe().Build(), .eos_tokens = {'\n'}};
}

inline RequestDraft DraftOf(std::string prompt, SamplingDraft sampling = {}) {
  return {.prompts = {std::move(prompt)}, .sampling = std::move(sampling)};
}

}  // namespace cistern
