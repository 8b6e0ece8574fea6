#pragma once

#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/json/writer.h"

namespace cistern {

struct HttpError {
  int status = 500;
  std::string message;  // Valid UTF-8, and under a kibibyte.
  std::string param;    // The field at fault, or empty.
  std::string code;     // OpenAI's name for the error, or empty.
};

// Maps the status codes that field_error.h lists. NOT_FOUND is an unknown model.
HttpError ToHttpError(const absl::Status& status);

// OpenAI's error object, which a route uses unless its dialect has another.
ReplyCoroutine WriteError(JsonWriter& json, HttpError error);

}  // namespace cistern
