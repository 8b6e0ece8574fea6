#pragma once

#include <memory>
#include <utility>

#include "scheduler/engine/request/validator.h"
#include "scheduler/text/chat/chat_encoder.h"
#include "scheduler/text/reply/reply_format.h"
#include "tests/scheduler/engine/byte_model.h"

namespace cistern {

// A validator for ByteModel, with a grammar process and a template that knows nothing of tools.
struct ChatValidator {
  ChatValidator() {
    const ChatTemplateOptions options{
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"};
    model.chat_template = ChatTemplate::Load("/nonexistent", *model.tokenizer, options).value();
    model.reply_format = ReplyFormat::Find(*model.chat_template, *model.tokenizer, options).value();
    model.chat_encoder =
        std::make_shared<ChatEncoder>(*model.chat_template, *model.tokenizer,
                                      /*is_override=*/false, model.reply_format->tool_prompt());
  }

  Validator validator() const {
    return {model, {.num_blocks = 1 << 20, .max_model_len = 1 << 20}, limits};
  }
  absl::StatusOr<ValidRequest> Validate(RequestDraft draft) const {
    return validator().Validate(std::move(draft));
  }

  ServedModel model = ByteModel();
  ServingLimits limits{.grammar_process_bytes = kGiB};
};

}  // namespace cistern
