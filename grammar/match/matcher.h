// XGrammar's matching, in this project's terms. Anything here may throw what XGrammar does, and
// calls Fiber::Checkpoint as it works.
#pragma once

#include <xgrammar/matcher.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/grammars/protocol.h"

namespace cistern {

// Binds grammars to the vocabulary. That costs little, because what each state of a grammar allows
// is worked out when a matcher first reaches the state, and then kept with the grammar. Grammars
// share nothing, so a mask cannot depend on what else has been asked.
xgrammar::GrammarCompiler MakeBinder(const grammar_protocol::Vocabulary& vocabulary);

// Frees what has been worked out for the grammar's states, which is then worked out again as it is
// needed. No mask of it may be under way.
void ForgetStates(xgrammar::CompiledGrammar& grammar);

// One choice's place in its grammar.
class Matcher {
 public:
  // `stop_tokens` must outlive it.
  explicit Matcher(std::span<const TokenId> stop_tokens) : stop_tokens_(stop_tokens) {}

  void Append(std::span<const TokenId> tokens) {
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  }

  // The mask of the token after those that were appended. Always give it the same grammar.
  absl::StatusOr<std::vector<uint32_t>> NextMask(const xgrammar::CompiledGrammar& grammar);

  // Keeps only the tokens. That makes it usable again after NextMask has been abandoned.
  void Rewind();

  // How many tokens NextMask has to take in.
  size_t num_new_tokens() const { return tokens_.size() - num_accepted_; }

 private:
  std::span<const TokenId> stop_tokens_;
  std::vector<TokenId> tokens_;
  size_t num_accepted_ = 0;
  std::optional<xgrammar::GrammarMatcher> parser_;
};

}  // namespace cistern
