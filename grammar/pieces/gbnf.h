#pragma once

#include <string>
#include <string_view>

#include "common/status.h"

namespace cistern::pieces {

// Reads a grammar in llama.cpp's GBNF and writes it in XGrammar's EBNF. The two look alike, but
// XGrammar's reads escapes differently, and has macros and attributes that clients must not reach.
// An error gives the line. `text` is valid UTF-8.
absl::StatusOr<std::string> TranslateGbnf(std::string_view text);

}  // namespace cistern::pieces
