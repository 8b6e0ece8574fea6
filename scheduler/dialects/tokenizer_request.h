#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/engine/request/request_draft.h"
#include "scheduler/json/reader.h"

namespace cistern {

struct TokenizeRequest {
  Prompt prompt;
  std::optional<bool> add_special_tokens;
};

struct DetokenizeRequest {
  std::vector<TokenId> tokens;
  bool skip_special_tokens = false;
};

// These keep the contract of Dialect::parse.
absl::StatusOr<TokenizeRequest> ParseTokenize(JsonValue body, std::string_view model_name,
                                              bool ignore_unknown = false);
absl::StatusOr<DetokenizeRequest> ParseDetokenize(JsonValue body, std::string_view model_name,
                                                  bool ignore_unknown = false);

}  // namespace cistern
