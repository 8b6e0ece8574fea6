#pragma once

#include <cstdint>
#include <optional>

namespace cistern::openai {

// What a completion or a chat completion asks of its reply, that the engine need not know.
struct ReplyOptions {
  std::optional<int64_t> prompt_logprobs;  // How many alternatives to list for each prompt token.
  bool include_usage = false;              // End a stream with an event that has the usage.
  bool continuous_usage = false;           // With that, give the usage so far in every event.
  bool return_token_ids = false;
  bool tokens_as_ids = false;  // In logprobs, name each token by its id.
};

}  // namespace cistern::openai
