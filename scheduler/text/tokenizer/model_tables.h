#pragma once

#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/string_list.h"

namespace cistern::tokenizer {

// The model.vocab and model.merges of a tokenizer.json, with tokens spelled as in the file. They
// are nearly all of its bytes.
struct ModelTables {
  // Takes a line of a merges.txt: "left right", or the "#version" heading. False if it is neither.
  bool AddMerge(std::string_view line) {
    if (line.starts_with("#version")) return true;
    const size_t space = line.find(' ');
    if (space == std::string_view::npos || space != line.rfind(' ')) return false;
    merges.Append(line.substr(0, space));
    merges.Append(line.substr(space + 1));
    return true;
  }

  StringList tokens;
  std::vector<TokenId> ids;  // ids[i] is the id of tokens[i].
  StringList merges;         // Two entries for each merge, in order of rank.

  // Not OK if the tables do not have a BPE model's shape. The error waits here so that a model of
  // another type can be refused by the name of that type, which is the more useful message.
  absl::Status status;
};

}  // namespace cistern::tokenizer
