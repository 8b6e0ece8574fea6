// How a request is refused. The code says what the client should do:
//   INVALID_ARGUMENT    change the request; the message names the field
//   OUT_OF_RANGE        it is too large for this server, now and always
//   RESOURCE_EXHAUSTED  try again shortly
//   UNAVAILABLE         the server is starting, asleep or stopping
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "common/status.h"

namespace cistern {

// INVALID_ARGUMENT with the message "field: problem".
absl::Status FieldError(std::string_view field, std::string_view problem);

template <typename... Args>
absl::Status InvalidField(std::string_view field, fmt::format_string<Args...> problem,
                          Args&&... args) {
  return FieldError(field, fmt::format(problem, std::forward<Args>(args)...));
}

// A FieldError for a request that is too long, in the words that OpenAI's clients look for.
absl::Status ContextError(std::string_view field, int max_model_len, std::string_view detail);
bool IsContextError(const absl::Status& status);

inline absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

// The field that an error from FieldError names, or else empty.
std::string FieldOf(const absl::Status& status);

// For an API that has its own name for the field. Any other status is returned as it is.
absl::Status RenameField(const absl::Status& status, std::string_view from, std::string_view to);

}  // namespace cistern
