#pragma once

#include <xgrammar/compiler.h>

#include <list>
#include <map>
#include <optional>

#include "common/grammars/protocol.h"

namespace cistern {

// One tenant's grammar, which its requests share.
struct SharedGrammar {
  grammar_protocol::Digest digest{};
  std::optional<xgrammar::Grammar> compiled;       // Unset until a compiler has finished.
  std::optional<xgrammar::CompiledGrammar> bound;  // That with the vocabulary, once it is needed.
  bool has_states = false;  // Whether `bound` has any for ForgetStates to free.
  bool is_large = false;
  int64_t compiled_bytes = 0;
  int64_t bytes = 0;  // Without what has been added by requests that are still open.
  int num_requests = 0;
};

// The grammars that requests use, and those that are kept for later ones.
class GrammarCache {
 public:
  // Finds or makes the grammar for one more request. It stays where it is until Release.
  SharedGrammar& Acquire(const grammar_protocol::Digest& digest);

  // After its last request, a grammar is kept if it has been compiled.
  void Release(SharedGrammar& grammar);

  // Null unless it is in use.
  SharedGrammar* Find(const grammar_protocol::Digest& digest);

  // Drops the kept grammar that was used least recently. Returns false if there is none.
  bool EvictOne();

  // What the grammars in use hold that cannot be forgotten.
  int64_t LeastBytesInUse(bool only_large) const;

  int num_kept() const { return static_cast<int>(kept_.size()); }
  int64_t kept_bytes() const { return kept_bytes_; }

 private:
  using List = std::list<SharedGrammar>;

  List in_use_;
  List kept_;  // Oldest first.
  std::map<grammar_protocol::Digest, List::iterator> by_digest_;
  int64_t kept_bytes_ = 0;
};

}  // namespace cistern
