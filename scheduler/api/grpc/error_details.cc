#include "scheduler/api/grpc/error_details.h"

#include <google/protobuf/unknown_field_set.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "cistern/v1/inference.pb.h"
#include "common/field_error.h"
#include "common/utf8.h"

namespace cistern::grpc_api {
namespace {

// The message is sent three times: twice in base64, and once with up to three bytes for each one.
constexpr size_t kMaxMessageBytes = 1000;
constexpr size_t kMaxFieldBytes = 256;

constexpr uint64_t kRetrySeconds = 1;  // As HTTP's Retry-After.

// A message from its fields' numbers and values. Neither gRPC nor Protobuf installs the
// definitions of google.rpc, so the few that are needed are written by number.
using Value = std::variant<uint64_t, std::string>;
std::string Encode(std::initializer_list<std::pair<int, Value>> fields) {
  google::protobuf::UnknownFieldSet message;
  for (const auto& [number, value] : fields) {
    if (const auto* bytes = std::get_if<std::string>(&value)) {
      message.AddLengthDelimited(number, *bytes);
    } else {
      message.AddVarint(number, std::get<uint64_t>(value));
    }
  }
  std::string bytes;
  message.SerializeToString(&bytes);
  return bytes;
}

// One more of a Status's `details`, which is an Any: {type_url, value}.
std::string Detail(std::string_view type, const std::string& message) {
  const std::string url = fmt::format("type.googleapis.com/google.rpc.{}", type);
  return Encode({{3, Encode({{1, url}, {2, message}})}});
}

std::string Shortened(std::string_view text, size_t max_bytes) {
  std::string valid = ToValidUtf8(text.substr(0, max_bytes + 4));
  std::string_view kept = valid;
  while (kept.size() > max_bytes) PopLastCharacter(kept);
  valid.resize(kept.size());
  return valid;
}

// The validator names a field without the message that holds it, as the HTTP API has none.
std::string PathOf(const std::string& field) {
  const std::string name = field.substr(0, field.find_first_of(".["));
  if (v1::SamplingParams::descriptor()->FindFieldByName(name) != nullptr)
    return "sampling." + field;
  if (v1::Chat::descriptor()->FindFieldByName(name) != nullptr) return "chat." + field;
  return field;
}

bool IsAsleep(const absl::Status& status) {
  return absl::IsUnavailable(status) && MessageOf(status).ends_with(" is asleep");
}

std::string ReasonOf(const absl::Status& status) {
  if (IsContextError(status)) return "CONTEXT_LENGTH_EXCEEDED";
  if (IsAsleep(status)) return "SERVER_ASLEEP";
  if (absl::IsFailedPrecondition(status) && MessageOf(status).starts_with("model_")) {
    return "MODEL_CHANGED";
  }
  return absl::StatusCodeToString(status.code());
}

}  // namespace

grpc::Status WithDetails(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  const std::string message = Shortened(MessageOf(status), kMaxMessageBytes);

  // Status: {code, message}. ErrorInfo: {reason, domain}.
  std::string details = Encode({{1, static_cast<uint64_t>(status.code())}, {2, message}});
  details += Detail("ErrorInfo", Encode({{1, ReasonOf(status)}, {2, "cistern"}}));

  // BadRequest: {field_violations: {field, description}}.
  if (const std::string field = FieldOf(status); !field.empty()) {
    std::string_view problem = MessageOf(status);
    if (problem.starts_with(field + ": ")) problem.remove_prefix(field.size() + 2);
    const std::string violation = Encode(
        {{1, Shortened(PathOf(field), kMaxFieldBytes)}, {2, Shortened(problem, kMaxMessageBytes)}});
    details += Detail("BadRequest", Encode({{1, violation}}));
  }

  // RetryInfo: {retry_delay: {seconds}}. A server that is asleep stays so until someone wakes it.
  if (absl::IsResourceExhausted(status) || (absl::IsUnavailable(status) && !IsAsleep(status))) {
    details += Detail("RetryInfo", Encode({{1, Encode({{1, kRetrySeconds}})}}));
  }
  return {static_cast<grpc::StatusCode>(status.code()), message, details};
}

}  // namespace cistern::grpc_api
