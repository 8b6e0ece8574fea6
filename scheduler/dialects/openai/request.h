#pragma once

#include <string_view>

#include "scheduler/dialects/fields.h"
#include "scheduler/dialects/openai/reply_options.h"
#include "scheduler/engine/request/request_draft.h"

namespace cistern::openai {

// Reads the fields that completions and chat completions share. Errors go to `fields`.
void ReadSharedFields(Fields& fields, std::string_view model_name, RequestDraft& draft,
                      ReplyOptions& options);

}  // namespace cistern::openai
