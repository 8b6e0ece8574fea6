#include "scheduler/dialects/tokenizer_request.h"

#include <string>

#include "common/field_error.h"
#include "scheduler/dialects/chat_fields.h"
#include "scheduler/dialects/common_fields.h"
#include "scheduler/dialects/fields.h"

namespace cistern {

absl::StatusOr<TokenizeRequest> ParseTokenize(JsonValue body, std::string_view model_name,
                                              bool ignore_unknown) {
  Fields fields(body, "", ignore_unknown);
  ReadModel(fields, model_name);
  TokenizeRequest request;
  fields.Read("add_special_tokens", request.add_special_tokens);
  fields.Refuse({"return_token_strs"}, {"false"});
  ReadOtherServersFields(fields);
  const JsonValue prompt = fields.Take("prompt");
  const JsonValue messages = fields.Take("messages");
  if (prompt.is(JsonValue::Type::kNull) == messages.is(JsonValue::Type::kNull)) {
    fields.Update(FieldError("prompt", "give either this or messages"));
  } else if (messages.is(JsonValue::Type::kNull)) {
    fields.Update(Convert(prompt, "prompt", request.prompt.emplace<std::string>()));
  } else {
    request.prompt = ReadChat(messages, fields, static_cast<int64_t>(body.text().size()));
  }
  RETURN_IF_ERROR(fields.Finish());
  return request;
}

absl::StatusOr<DetokenizeRequest> ParseDetokenize(JsonValue body, std::string_view model_name,
                                                  bool ignore_unknown) {
  Fields fields(body, "", ignore_unknown);
  ReadModel(fields, model_name);
  DetokenizeRequest request;
  fields.Read("skip_special_tokens", request.skip_special_tokens);
  const JsonValue tokens = fields.Take("tokens");
  RETURN_IF_ERROR(fields.Finish());
  ASSIGN_OR_RETURN(request.tokens, ToTokenIds(tokens, "tokens"));
  return request;
}

}  // namespace cistern
