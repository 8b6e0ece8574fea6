// POST /v1/chat/completions, with vLLM's extensions.
#pragma once

#include <string_view>

#include "scheduler/dialects/dialect.h"

namespace cistern::openai {

absl::StatusOr<ParsedRequest> ParseChatCompletion(JsonValue body, std::string_view model_name,
                                                  bool ignore_unknown);

inline constexpr Dialect kChatCompletion{.parse = ParseChatCompletion, .write_error = WriteError};

}  // namespace cistern::openai
