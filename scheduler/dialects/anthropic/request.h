// Anthropic's POST /v1/messages and /v1/messages/count_tokens.
#pragma once

#include <string_view>

#include "scheduler/dialects/anthropic/reply.h"
#include "scheduler/dialects/dialect.h"
#include "scheduler/dialects/tokenizer_request.h"

namespace cistern::anthropic {

absl::StatusOr<ParsedRequest> ParseMessages(JsonValue body, std::string_view model_name,
                                            bool ignore_unknown);

// Takes the same body, which needs no `max_tokens`.
absl::StatusOr<TokenizeRequest> ParseCountTokens(JsonValue body, std::string_view model_name,
                                                 bool ignore_unknown);

inline constexpr Dialect kMessages{.parse = ParseMessages, .write_error = WriteError};

}  // namespace cistern::anthropic
