#pragma once

#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/setting.h"

namespace cistern::tokenizer {

// The tokens, such as BOS and EOS, that a post-processor puts around the ids of a single text.
struct PostProcessor {
  static absl::StatusOr<PostProcessor> Read(const Setting& post_processor, int vocab_size);

  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;
  bool prefix_once = false;  // A text that starts with the prefix is not given another.
};

}  // namespace cistern::tokenizer
