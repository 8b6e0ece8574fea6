#include "grammar/match/grammar_cache.h"

namespace cistern {

SharedGrammar& GrammarCache::Acquire(const grammar_protocol::Digest& digest) {
  const auto [entry, is_new] = by_digest_.try_emplace(digest);
  List::iterator& grammar = entry->second;
  if (is_new) {
    grammar = in_use_.insert(in_use_.end(), {.digest = digest});
  } else if (grammar->num_requests == 0) {
    kept_bytes_ -= grammar->bytes;
    in_use_.splice(in_use_.end(), kept_, grammar);
  }
  ++grammar->num_requests;
  return *grammar;
}

void GrammarCache::Release(SharedGrammar& grammar) {
  if (--grammar.num_requests > 0) return;
  const auto entry = by_digest_.find(grammar.digest);
  if (grammar.compiled) {
    kept_bytes_ += grammar.bytes;
    kept_.splice(kept_.end(), in_use_, entry->second);
  } else {
    in_use_.erase(entry->second);
    by_digest_.erase(entry);
  }
}

SharedGrammar* GrammarCache::Find(const grammar_protocol::Digest& digest) {
  const auto entry = by_digest_.find(digest);
  return entry != by_digest_.end() && entry->second->num_requests > 0 ? &*entry->second : nullptr;
}

int64_t GrammarCache::LeastBytesInUse(bool only_large) const {
  constexpr int64_t kOverheadBytes = 16 * kKiB;  // About that of binding it, and of a request.
  int64_t bytes = 0;
  for (const SharedGrammar& grammar : in_use_) {
    if (!grammar.compiled || (only_large && !grammar.is_large)) continue;
    bytes += grammar.compiled_bytes + kOverheadBytes;
  }
  return bytes;
}

bool GrammarCache::EvictOne() {
  if (kept_.empty()) return false;
  kept_bytes_ -= kept_.front().bytes;
  by_digest_.erase(kept_.front().digest);
  kept_.pop_front();
  return true;
}

}  // namespace cistern
