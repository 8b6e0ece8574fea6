// XGrammar's matching, in this project's terms. Anything here may throw what XGrammar does, and
// calls Fiber::Checkpoint as it works.
#pragma once

#include <xgrammar/matcher.h>

#include <cstdint>
#include <span>
#include <vector>

#include "common/grammars/protocol.h"

namespace cistern {

// Binds grammars to the vocabulary. That costs little, because what each state of a grammar allows
// is worked out when a matcher first reaches the state, and then kept with the grammar. Grammars
// share nothing, so a mask cannot depend on what else has been asked.
xgrammar::GrammarCompiler MakeBinder(const grammar_protocol::Vocabulary& vocabulary);

// One choice's place in its grammar.
class Matcher {
 public:
  // `stop_tokens` must outlive it.
  Matcher(const xgrammar::CompiledGrammar& grammar, std::span<const TokenId> stop_tokens);

  // Takes the tokens, and returns the mask of the next one. It cannot be used after an error.
  absl::StatusOr<std::vector<uint32_t>> Advance(std::span<const TokenId> tokens);

 private:
  bool Accept(TokenId token);

  xgrammar::GrammarMatcher matcher_;
  std::span<const TokenId> stop_tokens_;
  int vocab_size_;
};

}  // namespace cistern
