#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/text/tokenizer/model_tables.h"
#include "scheduler/text/tokenizer/setting.h"

namespace cistern::tokenizer {

// A parsed tokenizer.json. The vocabulary and the merges are never held as a JSON tree, which would
// take ten times their size.
struct TokenizerFile {
  static absl::StatusOr<TokenizerFile> Parse(std::string_view json);

  // The same, but frees the file's text on return, before the tokenizer's tables are built.
  static absl::StatusOr<TokenizerFile> ParseAndFree(std::string&& json);

  // Reads a vocab.json, which is model.vocab alone.
  static absl::StatusOr<ModelTables> ParseVocab(std::string_view json);

  std::shared_ptr<const nlohmann::json> settings;  // Everything but the tables.
  ModelTables tables;
  bool from_vocab_files = false;  // It was put together from vocab.json and merges.txt.
};

}  // namespace cistern::tokenizer
