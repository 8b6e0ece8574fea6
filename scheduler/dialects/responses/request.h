// POST /v1/responses, without stored state or hosted tools.
#pragma once

#include <string_view>

#include "scheduler/dialects/dialect.h"

namespace cistern::responses {

absl::StatusOr<ParsedRequest> ParseCreate(JsonValue body, std::string_view model_name,
                                          bool ignore_unknown);

inline constexpr Dialect kCreate{.parse = ParseCreate, .write_error = WriteError};

}  // namespace cistern::responses
