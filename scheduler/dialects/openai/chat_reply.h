// The replies of /v1/chat/completions.
#pragma once

#include <memory>

#include "scheduler/dialects/dialect.h"
#include "scheduler/dialects/openai/chat_message.h"
#include "scheduler/dialects/openai/reply_options.h"

namespace cistern::openai {

std::unique_ptr<ReplyWriter> MakeChatWriter(const ReplyOptions& options,
                                            const MessageOptions& message);

}  // namespace cistern::openai
