// Carries a compiled grammar from one process to another. XGrammar's own JSON would repeat the
// whole automaton for every rule.
#pragma once

#include <xgrammar/grammar.h>

#include <optional>
#include <string>
#include <string_view>

#include "common/units.h"

namespace cistern {

// Builds the grammar's automata, which is the costly part of compiling and needs no vocabulary.
// Throws what XGrammar does.
std::string OptimizeAndPack(const xgrammar::Grammar& grammar);

// Takes about as long as copying the bytes.
std::optional<xgrammar::Grammar> Unpack(std::string_view bytes);

// Large grammars and small ones wait for room apart, so that neither kind can starve the other.
inline bool IsLargeGrammar(std::string_view packed) { return packed.size() > 32 * kKiB; }

}  // namespace cistern
