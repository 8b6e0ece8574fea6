// POST /v1/completions, with vLLM's extensions.
#pragma once

#include <string_view>

#include "scheduler/dialects/dialect.h"

namespace cistern::openai {

absl::StatusOr<ParsedRequest> ParseCompletion(JsonValue body, std::string_view model_name,
                                              bool ignore_unknown);

inline constexpr Dialect kCompletion{.parse = ParseCompletion, .write_error = WriteError};

}  // namespace cistern::openai
