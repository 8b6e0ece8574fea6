// The fields that several routes have.
#pragma once

#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/dialects/fields.h"
#include "scheduler/engine/request/request_draft.h"

namespace cistern {

// `model` may be unset. Any name but the served one is NOT_FOUND.
void ReadModel(Fields& fields, std::string_view served_name);

absl::Status UnknownModel(std::string_view served_name);

// Reads the sampling fields that OpenAI, vLLM and SGLang all spell the same way.
void ReadSampling(Fields& fields, SamplingDraft& sampling);

// Reads what vLLM adds to each of OpenAI's routes, and every field that gives a constraint.
void ReadVllmFields(Fields& fields, RequestDraft& draft);

// `stream`, the sampling fields and vLLM's, for an API whose reply is the items of one choice.
void ReadListedReplyFields(Fields& fields, RequestDraft& draft);

// Takes what clients send for other servers, where it cannot change the answer. Refuses what would
// constrain the answer and has not been read, even on a server that ignores unknown fields.
void ReadOtherServersFields(Fields& fields);

absl::StatusOr<std::vector<TokenId>> ToTokenIds(JsonValue list, std::string_view field);

// A string, a list of token ids, or a batch: a list of either.
absl::StatusOr<std::vector<Prompt>> ToPrompts(JsonValue value, std::string_view field);
bool IsBatch(JsonValue prompts);

}  // namespace cistern
