#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/setting.h"
#include "scheduler/text/tokenizer/string_list.h"

namespace cistern::pipeline {

// model.vocab and model.merges, which are nearly all of a file, as the file spells them.
struct ModelTables {
  // Takes a line of a merges.txt, "left right" or its heading. False if it is neither.
  bool AddMerge(std::string_view line);

  StringList tokens;
  std::vector<TokenId> ids;  // Of each of `tokens`.
  StringList merges;         // Two entries for each merge, best first.

  // Not OK if the tables do not have a BPE model's shape. Another model's name is the better error.
  absl::Status status;
};

// A parsed tokenizer.json. The tables never become a JSON tree, which is ten times their size.
struct TokenizerFile {
  static absl::StatusOr<TokenizerFile> Parse(std::string_view json);

  // Reads a vocab.json, which is model.vocab alone.
  static absl::StatusOr<ModelTables> ParseVocab(std::string_view json);

  std::shared_ptr<const nlohmann::json> settings;  // Everything but the tables.
  ModelTables tables;
  bool from_vocab_files = false;  // It was put together from vocab.json and merges.txt.
};

}  // namespace cistern::pipeline
