#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "scheduler/text/tokenizer/added_tokens.h"
#include "scheduler/text/tokenizer/bpe.h"
#include "scheduler/text/tokenizer/files/tokenizer_file.h"
#include "scheduler/text/tokenizer/normalizer.h"
#include "scheduler/text/tokenizer/post_processor.h"
#include "scheduler/text/tokenizer/pre_tokenizer.h"
#include "scheduler/text/tokenizer/string_list.h"

namespace cistern::pipeline {

// All that a tokenizer's files say, whichever kind they are.
struct Stages {
  // `files` has the settings beside the tokenizer, each under its name less ".json". A token that
  // only they declare is left out if its id would not be under `model_vocab_size`.
  static absl::StatusOr<Stages> FromJson(absl::StatusOr<TokenizerFile> file, const Setting& files,
                                         int model_vocab_size);
  static absl::StatusOr<Stages> FromSentencePiece(std::string_view model, const Setting& files);

  int vocab_size() const;  // One more than the highest id.
  std::string_view BytesOf(TokenId token) const;

  Bpe model;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  AddedTokens added;
  PostProcessor post_processor;

  // The bytes of each of the model's tokens. Empty if it is byte-level: its vocabulary has them.
  StringList decoded;
  bool strips_leading_space = false;

  std::vector<std::string> notices;  // Where the files disagree, and which of them counts.
};

}  // namespace cistern::pipeline
