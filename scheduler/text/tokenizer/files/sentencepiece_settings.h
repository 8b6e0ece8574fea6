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
  // `files` has each file's contents under its name, less ".json". Any may be missing.
  static absl::StatusOr<SentencePieceSettings> Read(const Setting& files,
                                                    const Vocabulary& vocabulary);

  // One that has a piece's id takes the piece's place.
  std::map<TokenId, AddedToken> added_tokens;
  PostProcessor post_processor;
  Prefix prefix = Prefix::kAlways;  // If the model has a dummy prefix at all.
};

}  // namespace cistern::tokenizer
