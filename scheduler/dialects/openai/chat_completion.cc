#include "scheduler/dialects/openai/chat_completion.h"

#include <utility>

#include "common/field_error.h"
#include "scheduler/dialects/chat_fields.h"
#include "scheduler/dialects/openai/chat_reply.h"
#include "scheduler/dialects/openai/request.h"

namespace cistern::openai {
namespace {

void ReadLogprobs(Fields& fields, RequestDraft& draft) {
  bool logprobs = false;
  int64_t top_logprobs = 0;
  fields.Read("logprobs", logprobs);
  fields.Read("top_logprobs", top_logprobs);
  if (logprobs) {
    draft.sampling.logprobs = top_logprobs;
    draft.field_names.emplace_back("logprobs", "top_logprobs");
  } else if (top_logprobs != 0) {
    fields.Update(FieldError("top_logprobs", "needs logprobs to be true"));
  }
}

// vLLM's, SGLang's, llama.cpp's and Groq's fields. Returns false if it is to stay in `content`.
bool ReadReasoningStyle(Fields& fields, MessageOptions& message) {
  fields.Read("include_reasoning", message.include_reasoning);
  if (fields.AllowNeutral({"reasoning_format"}, {R"("hidden")"})) message.include_reasoning = false;
  const bool stays = fields.AllowNeutral({"separate_reasoning", "reasoning_format"},
                                         {"false", R"("none")", R"("raw")"});
  return !stays || !message.include_reasoning;
}

}  // namespace

absl::StatusOr<ParsedRequest> ParseChatCompletion(JsonValue body, std::string_view model_name,
                                                  bool ignore_unknown) {
  Fields fields(body, "", ignore_unknown);
  RequestDraft draft;
  ReplyOptions options;
  MessageOptions message;
  const bool splits_reasoning = ReadReasoningStyle(fields, message);
  ReadSharedFields(fields, model_name, draft, options);
  Chat chat = ReadChat(fields.Take("messages"), fields, std::ssize(body.text()));
  chat.splits_reasoning = splits_reasoning;
  message.allows_calls = chat.tool_use.allows_calls();
  draft.prompts.emplace_back(std::move(chat));
  ReadLogprobs(fields, draft);
  fields.Refuse({"function_call"}, {R"("none")", R"("auto")"});
  fields.Refuse({"modalities"}, {R"(["text"])"});
  fields.AllowNeutral({"verbosity"}, {R"("medium")"});
  fields.Refuse({"echo"}, {"false"});
  fields.Ignore({"prediction"});
  RETURN_IF_ERROR(fields.Finish());
  return ParsedRequest{std::move(draft), MakeChatWriter(options, message)};
}

}  // namespace cistern::openai
