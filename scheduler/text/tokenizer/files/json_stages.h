#pragma once

#include "common/status.h"
#include "scheduler/text/tokenizer/files/tokenizer_file.h"
#include "scheduler/text/tokenizer/setting.h"
#include "scheduler/text/tokenizer/stages.h"

namespace cistern::tokenizer {

// Builds the stages that a tokenizer.json describes, and applies the settings files beside it
// (declared_tokens.h describes `files`). A token that only those files declare is left out if its
// id would be `model_vocab_size` or more.
absl::StatusOr<Stages> StagesFromJson(absl::StatusOr<TokenizerFile> file, const Setting& files,
                                      int model_vocab_size);

}  // namespace cistern::tokenizer
