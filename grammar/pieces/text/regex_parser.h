// The syntax that ECMAScript's and Python's regular expressions share.
#pragma once

#include <string_view>
#include <vector>

#include "common/status.h"
#include "grammar/pieces/text/char_set.h"
#include "grammar/pieces/text/counts.h"
#include "grammar/pieces/text/effort.h"

namespace cistern::pieces {

struct RegexNode {
  enum class Kind : uint8_t {
    kCharacter,
    kSequence,
    kChoice,
    kRepeat,
    kStart,
    kEnd,
    kLookahead,
    kNegativeLookahead,
  };

  Kind kind = Kind::kSequence;
  std::vector<RegexNode> children;
  Counts counts;

  // Engines differ on \d, \w, \s and the dot. `narrow` is what all match, and `wide` what any does.
  CharSet narrow;
  CharSet wide;
};

// An error names the construct, and where it is. `pattern` is valid UTF-8.
absl::StatusOr<RegexNode> ParseRegex(std::string_view pattern, Effort& effort);

}  // namespace cistern::pieces
