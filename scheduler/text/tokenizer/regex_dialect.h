#pragma once

#include <string>
#include <string_view>

#include "common/status.h"

namespace cistern::tokenizer {

// The patterns in a tokenizer.json are written for Oniguruma. This gives a PCRE2 pattern of the
// same meaning, with classes widened to Unicode 16, or names the construct that has none.
absl::StatusOr<std::string> TranslateRegex(std::string_view pattern);

}  // namespace cistern::tokenizer
