#include "scheduler/dialects/http_error.h"

#include <string_view>

#include "common/field_error.h"
#include "common/utf8.h"

namespace cistern {
namespace {

// A template's message can quote a client's text, at any length.
constexpr size_t kMaxMessageBytes = 1000;

int HttpStatusOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kAborted:
      return 409;
    case absl::StatusCode::kOutOfRange:
      return 413;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kUnavailable:
      return 503;
    case absl::StatusCode::kDeadlineExceeded:
      return 504;
    default:
      return 500;
  }
}

std::string CodeOf(const absl::Status& status) {
  if (absl::IsNotFound(status)) return "model_not_found";
  if (absl::IsUnauthenticated(status)) return "invalid_api_key";
  return IsContextError(status) ? "context_length_exceeded" : "";
}

std::string_view TypeOf(int status) {
  if (status == 429) return "rate_limit_error";
  return status >= 500 ? "server_error" : "invalid_request_error";
}

}  // namespace

HttpError ToHttpError(const absl::Status& status) {
  return {.status = HttpStatusOf(status.code()),
          .message = ToValidUtf8(MessageOf(status).substr(0, kMaxMessageBytes)),
          .param = absl::IsNotFound(status) ? "model" : FieldOf(status),
          .code = CodeOf(status)};
}

ReplyCoroutine WriteError(JsonWriter& json, HttpError error) {
  json.BeginObject().Key("error").BeginObject().Key("message");
  co_yield WriteLongString(json, error.message);
  json.Key("type").String(TypeOf(error.status)).Key("param");
  if (error.param.empty()) {
    json.Null();
  } else {
    json.String(error.param);
  }
  json.Key("code");
  if (error.code.empty()) {
    json.Null();
  } else {
    json.String(error.code);
  }
  json.EndObject().EndObject();
}

}  // namespace cistern
