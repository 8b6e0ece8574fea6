#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "scheduler/text/tokenizer/added_tokens.h"
#include "scheduler/text/tokenizer/bpe.h"
#include "scheduler/text/tokenizer/normalizer.h"
#include "scheduler/text/tokenizer/post_processor.h"
#include "scheduler/text/tokenizer/pre_tokenizer.h"
#include "scheduler/text/tokenizer/string_list.h"

namespace cistern::tokenizer {

// The stages of a loaded tokenizer, in the same form whichever files they were read from.
struct Stages {
  // One more than the highest id.
  int vocab_size() const {
    int size = model.vocabulary().size();
    for (const AddedToken& token : added.all()) size = std::max(size, token.id + 1);
    return size;
  }

  // What a token decodes to. Empty for an unknown id.
  std::string_view BytesOf(TokenId token) const {
    if (const AddedToken* found = added.FindId(token)) return found->bytes;
    const bool is_decoded = token >= 0 && token < decoded.size();
    return is_decoded ? decoded[token] : model.vocabulary().BytesOf(token);
  }

  Bpe model;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  AddedTokens added;
  PostProcessor post_processor;

  // What each token of the vocabulary decodes to. Empty for a byte-level model, whose vocabulary
  // already holds those bytes.
  StringList decoded;
  bool strips_leading_space = false;

  std::vector<std::string> notices;  // Where the files disagree, and which one is used.
};

}  // namespace cistern::tokenizer
