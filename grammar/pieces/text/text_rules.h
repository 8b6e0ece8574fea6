// Writes the texts of an automaton as rules, in the shapes that XGrammar masks fastest.
#pragma once

#include <string_view>

#include "grammar/pieces/text/automaton.h"
#include "grammar/pieces/text/rule_set.h"

namespace cistern::pieces {

// The texts that an automaton accepts and that have an allowed length, in characters.
struct Texts {
  Automaton automaton = Automaton::AnyTextOf(CharSet::All());
  Counts length;

  auto operator<=>(const Texts&) const = default;
};

// How a text is written, and what ends it.
struct Spelling {
  bool json_escapes = false;
  std::string_view end;  // Empty, or starts with an ASCII character.
};

inline constexpr Spelling kJsonString = {.json_escapes = true, .end = "\""};

// A rule for a text and its end. So that masks stay fast, it allows fewer texts than `texts` has
// where their length is bounded: see "Strings" in docs/structured-output.md.
Symbol TextRule(const Texts& texts, Spelling spelling, RuleSet& rules, Effort& effort);

}  // namespace cistern::pieces
