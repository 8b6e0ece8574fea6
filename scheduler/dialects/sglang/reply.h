// The replies of /generate.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "scheduler/dialects/dialect.h"

namespace cistern::sglang {

// What a request asks of its reply, that the engine need not know.
struct ReplyOptions {
  bool batch = false;  // A whole reply is a list of choices, and a stream's events have an index.
  bool text_in_logprobs = false;
  std::optional<int64_t> first_listed;  // The first prompt position in logprobs. Unset: the last.
};

std::unique_ptr<ReplyWriter> MakeWriter(const ReplyOptions& options);

}  // namespace cistern::sglang
