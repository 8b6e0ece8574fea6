#include "common/field_error.h"

#include <absl/strings/cord.h>

namespace cistern {
namespace {

constexpr char kFieldPayload[] = "cistern/field";
constexpr std::string_view kContextPhrase = "This model's maximum context length is ";

}  // namespace

absl::Status FieldError(std::string_view field, std::string_view problem) {
  absl::Status status = Invalid("{}: {}", field, problem);
  status.SetPayload(kFieldPayload, absl::Cord(absl::string_view(field.data(), field.size())));
  return status;
}

absl::Status ContextError(std::string_view field, int max_model_len, std::string_view detail) {
  return InvalidField(field, "{}{} tokens, and {}", kContextPhrase, max_model_len, detail);
}

bool IsContextError(const absl::Status& status) {
  return MessageOf(status).starts_with(fmt::format("{}: {}", FieldOf(status), kContextPhrase));
}

std::string FieldOf(const absl::Status& status) {
  return std::string(status.GetPayload(kFieldPayload).value_or(absl::Cord()));
}

absl::Status RenameField(const absl::Status& status, std::string_view from, std::string_view to) {
  if (from.empty() || FieldOf(status) != from) return status;
  return FieldError(to, MessageOf(status).substr(from.size() + std::string_view(": ").size()));
}

}  // namespace cistern
