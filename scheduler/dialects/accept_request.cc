#include "scheduler/dialects/accept_request.h"

#include <utility>

#include "scheduler/engine/submit.h"

namespace cistern {
namespace {

// What writing any reply holds: the coroutines' frames, a delta's text, and a ChoiceReader.
int64_t WritingBytes(const ServedModel& model, const ValidRequest& request) {
  const int64_t delta_bytes = kMaxDeltaTokens * model.tokenizer->max_token_bytes();
  return 4 * kKiB + delta_bytes + 2 * request.text_rules().stream_bytes() +
         ChoiceReader::MemoryBytes(request);
}

}  // namespace

absl::StatusOr<ParsedRequest> ParseBody(const Services& services, const Dialect& dialect,
                                        std::string_view body) {
  ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(body));
  return dialect.parse(json, services.model.name, services.model.ignore_unknown_fields);
}

absl::StatusOr<Accepted> Accept(const Services& services, ParsedRequest request, int64_t body_bytes,
                                Generation::Listener listener, int64_t transport_bytes) {
  const ReplyWriter& writer = *request.writer;
  const auto reply_bytes = [&](const ValidRequest& valid) {
    return ReplySize{
        WritingBytes(services.model, valid) + writer.HeldBytes(valid) + transport_bytes,
        writer.HeldBytesPerToken(valid)};
  };
  ASSIGN_OR_RETURN(Generation generation, Submit(services, std::move(request.draft), body_bytes,
                                                 reply_bytes, std::move(listener)));
  return Accepted{std::move(generation), std::move(request.writer)};
}

}  // namespace cistern
