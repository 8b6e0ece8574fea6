#include "scheduler/api/batch_request.h"

#include "common/field_error.h"
#include "scheduler/dialects/openai/chat_completion.h"
#include "scheduler/dialects/openai/completion.h"
#include "scheduler/dialects/responses/request.h"

namespace cistern {
namespace {

const Dialect* DialectOf(std::string_view url) {
  if (url == kCompletionsUrl) return &openai::kCompletion;
  if (url == kChatCompletionsUrl) return &openai::kChatCompletion;
  return url == kResponsesUrl ? &responses::kCreate : nullptr;
}

}  // namespace

absl::Status UnknownBatchUrl() {
  return InvalidField("url", "must be {}, {} or {}", kCompletionsUrl, kChatCompletionsUrl,
                      kResponsesUrl);
}

absl::StatusOr<ParsedRequest> ParseBatchRequest(const Services& services, std::string_view url,
                                                std::string_view body) {
  const Dialect* dialect = DialectOf(url);
  if (dialect == nullptr) return UnknownBatchUrl();
  ASSIGN_OR_RETURN(ParsedRequest request, ParseBody(services, *dialect, body));
  request.draft.stream = false;
  return request;
}

std::string BatchReply::NextPiece() {
  if (!writing_) writing_ = accepted_.writer->WriteWhole(context_);
  while (!json_.full() && writing_->Resume() != Progress::kDone) continue;
  return json_.Take();
}

}  // namespace cistern
