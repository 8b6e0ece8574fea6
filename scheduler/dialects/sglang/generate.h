// POST /generate, which is SGLang's own API.
#pragma once

#include <string_view>

#include "scheduler/dialects/dialect.h"

namespace cistern::sglang {

absl::StatusOr<ParsedRequest> ParseGenerate(JsonValue body, std::string_view model_name,
                                            bool ignore_unknown);

inline constexpr Dialect kGenerate{.parse = ParseGenerate, .write_error = WriteError};

}  // namespace cistern::sglang
