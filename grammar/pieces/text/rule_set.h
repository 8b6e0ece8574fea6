// A context-free grammar under construction, and its text in XGrammar's EBNF.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/pieces/text/char_set.h"
#include "grammar/pieces/text/counts.h"
#include "grammar/pieces/text/effort.h"

namespace cistern::pieces {

// A terminal, or a reference to a rule.
struct Symbol {
  static constexpr int kNoRule = -1;

  std::string text;  // A terminal's EBNF, or what follows a rule's name.
  int rule = kNoRule;
};

using Sequence = std::vector<Symbol>;
using Choices = std::vector<Sequence>;

// `text` is valid UTF-8.
Symbol Literal(std::string_view text);

class RuleSet {
 public:
  explicit RuleSet(Effort& effort) : effort_(effort) {}

  // A rule that matches nothing until it is defined, for rules that refer to themselves.
  Symbol Declare();
  void Define(const Symbol& rule, Choices choices);

  // Equal choices share one rule.
  Symbol Add(Choices choices);
  Symbol Nothing() { return Add({}); }

  // One character of `set`, or `counts` of them. Surrogates are left out, as UTF-8 has none.
  Symbol Character(const CharSet& set);
  Symbol Characters(const CharSet& set, Counts counts);

  // `counts` characters, each in one of `spellings`, which are terminals and none a prefix of
  // another. A literal must follow that none starts as. See cmake/xgrammar.cmake.
  Symbol Counted(Choices spellings, Counts counts);

  // One of `texts`. Many become a trie, so that the matcher follows few at a time.
  Symbol OneOf(std::vector<std::string> texts);

  Symbol Repeat(Sequence sequence, Counts counts);

  // Removes each choice that no text can finish, so that a reply never reaches a dead end.
  // If `root` itself is such, returns the rules from it down to the cause, and otherwise none.
  std::vector<int> RemoveDeadEnds(const Symbol& root);

  // Only the rules that `root` reaches.
  std::string Print(const Symbol& root) const;

 private:
  Symbol Trie(std::span<const std::string> sorted, size_t offset, int depth);
  std::vector<bool> FindRulesThatFinish() const;
  int SkipAliases(int rule) const;

  Effort& effort_;
  std::vector<Choices> rules_;
  absl::flat_hash_map<std::string, int> rule_of_body_;
  absl::flat_hash_set<int> counted_;
};

}  // namespace cistern::pieces
