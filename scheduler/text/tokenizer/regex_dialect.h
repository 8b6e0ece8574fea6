#pragma once

#include <string>
#include <string_view>

#include "common/status.h"

namespace cistern::tokenizer {

// The patterns in a tokenizer.json are written for Oniguruma. This returns a PCRE2 pattern of the
// same meaning, with its character classes extended to Unicode 16. If a construct cannot be
// translated, the error names it.
//
// Oniguruma itself is not used because it takes 40 bytes of heap for each character of a match.
absl::StatusOr<std::string> TranslateRegex(std::string_view pattern);

}  // namespace cistern::tokenizer
