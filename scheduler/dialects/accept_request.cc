#include "scheduler/dialects/accept_request.h"

#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/openai/reply.h"
#include "scheduler/dialects/sglang/reply.h"

namespace cistern {
namespace {

// What writing the reply holds: the coroutines' frames, a delta, and a text stream.
int64_t ReplyBytes(const Services& services, const ValidRequest& request, Dialect dialect) {
  const int64_t delta_bytes = kMaxDeltaTokens * services.model.tokenizer->max_token_bytes();
  const int64_t bytes = 4 * kKiB + delta_bytes + 3 * request.text_rules->stream_bytes();
  if (!request.stream) return bytes;
  return bytes +
         (dialect == Dialect::kSglang ? SglangStreamBytes(request) : OpenAiStreamBytes(request));
}

}  // namespace

absl::StatusOr<GenerationRequest> ParseBody(const Services& services, Dialect dialect,
                                            std::string_view body) {
  ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(body));
  const std::string_view name = services.model.name;
  const bool ignore_unknown = services.model.ignore_unknown_fields;
  if (dialect == Dialect::kSglang) return ParseSglangGenerate(json, name, ignore_unknown);
  if (dialect == Dialect::kChat) return ParseChatCompletion(json, name, ignore_unknown);
  return ParseCompletion(json, name, ignore_unknown);
}

absl::StatusOr<Accepted> Accept(const Services& services, GenerationRequest request,
                                int64_t body_bytes, Generation::Listener listener) {
  absl::StatusOr<ValidRequest> valid =
      services.validator.ForBody(body_bytes).Validate(std::move(request.draft));
  if (!valid.ok()) {
    absl::Status status = valid.status();
    for (const auto& [from, to] : request.field_names) status = RenameField(status, from, to);
    return status;
  }
  SkipFirstListedScore(request.format, *valid);
  valid->reply_bytes += ReplyBytes(services, *valid, request.format.dialect);
  ASSIGN_OR_RETURN(Generation generation,
                   services.engine.Submit(*std::move(valid), std::move(listener)));
  return Accepted{std::move(generation), std::move(request.format)};
}

}  // namespace cistern
