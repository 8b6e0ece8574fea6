#include "scheduler/dialects/openai/batch_request.h"

#include "common/field_error.h"
#include "scheduler/dialects/openai/chat_completion.h"
#include "scheduler/dialects/openai/completion.h"

namespace cistern {

absl::Status UnknownBatchUrl() {
  return InvalidField("url", "must be {} or {}", kCompletionsUrl, kChatCompletionsUrl);
}

absl::StatusOr<ParsedRequest> ParseBatchRequest(const Services& services, std::string_view url,
                                                std::string_view body) {
  if (url != kCompletionsUrl && url != kChatCompletionsUrl) return UnknownBatchUrl();
  const Dialect& dialect = url == kCompletionsUrl ? openai::kCompletion : openai::kChatCompletion;
  ASSIGN_OR_RETURN(ParsedRequest request, ParseBody(services, dialect, body));
  request.draft.stream = false;
  return request;
}

std::string BatchReply::NextPiece() {
  if (!writing_) writing_ = accepted_.writer->WriteWhole(context_);
  while (!json_.full() && writing_->Resume() != Progress::kDone) continue;
  return json_.Take();
}

}  // namespace cistern
