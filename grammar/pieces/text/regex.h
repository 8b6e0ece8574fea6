#pragma once

#include <string_view>

#include "grammar/pieces/text/automaton.h"
#include "grammar/pieces/text/regex_parser.h"

namespace cistern::pieces {

// How much of a text a regex must match.
enum class Extent : uint8_t { kWhole, kAnyPart };

// Where engines differ: the texts that all of them match, or at least those that any does.
enum class Reading : uint8_t { kNarrow, kWide };

Automaton RegexAutomaton(const RegexNode& regex, Extent extent, Reading reading, Effort& effort);

// For a regex of our own, which is valid and matches the whole text.
Automaton KnownRegex(std::string_view pattern, Effort& effort);

}  // namespace cistern::pieces
