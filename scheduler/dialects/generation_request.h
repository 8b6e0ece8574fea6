#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/status.h"
#include "scheduler/engine/request/request_draft.h"
#include "scheduler/json/reader.h"

namespace cistern {

enum class Dialect : uint8_t { kCompletion, kChat, kSglang };

// What a request asks of its reply that the engine need not know.
struct ReplyFormat {
  Dialect dialect = Dialect::kCompletion;

  // OpenAI's and vLLM's.
  bool echo = false;
  std::vector<std::string> echo_texts;  // Each prompt as it was sent; empty if that was as ids.
  std::optional<int64_t> prompt_logprobs;
  bool include_usage = false;
  bool continuous_usage = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;

  // SGLang's.
  bool batch = false;
  bool text_in_logprobs = false;
  std::optional<int64_t> first_listed;  // Of the prompt's positions. Unset: its last.
};

// The body of an inference request, translated.
struct GenerationRequest {
  RequestDraft draft;
  ReplyFormat format;

  // For errors: the validator's name for a field, and the one that this request used.
  std::vector<std::pair<std::string_view, std::string_view>> field_names;
};

// These check types and refuse what is not supported; ranges are left to the validator. An unknown
// model is NOT_FOUND. None holds more than HttpParseBytes, and no result refers to the body. With
// `ignore_unknown`, a field that they do not know is dropped.
absl::StatusOr<GenerationRequest> ParseCompletion(JsonValue body, std::string_view model_name,
                                                  bool ignore_unknown = false);
absl::StatusOr<GenerationRequest> ParseChatCompletion(JsonValue body, std::string_view model_name,
                                                      bool ignore_unknown = false);
absl::StatusOr<GenerationRequest> ParseSglangGenerate(JsonValue body, std::string_view model_name,
                                                      bool ignore_unknown = false);

}  // namespace cistern
