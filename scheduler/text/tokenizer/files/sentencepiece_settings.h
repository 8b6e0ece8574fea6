#pragma once

#include <map>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/added_tokens.h"
#include "scheduler/text/tokenizer/metaspace.h"
#include "scheduler/text/tokenizer/post_processor.h"
#include "scheduler/text/tokenizer/setting.h"
#include "scheduler/text/tokenizer/vocabulary.h"

namespace cistern::tokenizer {

// What a model's Python tokenizer class adds to its tokenizer.model, from the JSON files beside it.
struct SentencePieceSettings {
  // declared_tokens.h describes `files`.
  static absl::StatusOr<SentencePieceSettings> Read(const Setting& files,
                                                    const Vocabulary& vocabulary);

  // By id. An added token that has the id of a piece replaces that piece.
  std::map<TokenId, AddedToken> added_tokens;
  PostProcessor post_processor;
  PrependScheme prefix = PrependScheme::kAlways;  // Used only if add_dummy_prefix is set.
};

}  // namespace cistern::tokenizer
