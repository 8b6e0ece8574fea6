#include "scheduler/dialects/openai/batch_request.h"

#include "common/field_error.h"

namespace cistern {

absl::Status UnknownBatchUrl() {
  return InvalidField("url", "must be {} or {}", kCompletionsUrl, kChatCompletionsUrl);
}

absl::StatusOr<GenerationRequest> ParseBatchRequest(const Services& services, std::string_view url,
                                                    std::string_view body) {
  if (url != kCompletionsUrl && url != kChatCompletionsUrl) return UnknownBatchUrl();
  const Dialect dialect = url == kCompletionsUrl ? Dialect::kCompletion : Dialect::kChat;
  ASSIGN_OR_RETURN(GenerationRequest request, ParseBody(services, dialect, body));
  request.draft.stream = false;
  return request;
}

std::string BatchReply::NextPiece() {
  if (!writing_) writing_ = WriteOpenAiReply(context_);
  while (!json_.full() && writing_->Resume() != Progress::kDone) continue;
  return json_.Take();
}

}  // namespace cistern
