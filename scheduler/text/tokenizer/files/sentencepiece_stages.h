#pragma once

#include <string_view>

#include "common/status.h"
#include "scheduler/text/tokenizer/setting.h"
#include "scheduler/text/tokenizer/stages.h"

namespace cistern::tokenizer {

// Expresses SentencePiece's BPE in the stages of a tokenizer.json. `model` is the bytes of a
// tokenizer.model, and declared_tokens.h describes `files`.
absl::StatusOr<Stages> StagesFromSentencePiece(std::string_view model, const Setting& files);

}  // namespace cistern::tokenizer
