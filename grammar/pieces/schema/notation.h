// How values are spelt: in JSON, or as a family of models writes the arguments of a call.
#pragma once

#include <memory>

#include "common/grammar.h"
#include "grammar/pieces/schema/schema.h"
#include "grammar/pieces/text/text_rules.h"

namespace cistern::pieces {

// The symbols around and between the items of an array, or the members of an object.
struct Punctuation {
  Sequence open;
  Sequence between;
  Sequence close;
  Sequence close_empty;
};

class Notation {
 public:
  virtual ~Notation() = default;

  // The types of value that it can write.
  virtual Types types() const { return kAllTypes; }

  // `container` is kObject or kArray.
  virtual Punctuation PunctuationOf(Types container) = 0;

  // A member's name, with what leads to its value.
  virtual Sequence Name(const std::string& name) = 0;
  virtual Sequence Name(const Texts& names) = 0;

  // The notation of the items and of the members' values.
  virtual Notation& inner() { return *this; }

  // `rivals` are the other types that the value may have, for a notation that could confuse them.
  virtual Sequence String(const Texts& texts, Types rivals) = 0;
  virtual Sequence String(std::vector<std::string> choices, Types rivals) = 0;

  // Each way to write null, true or false.
  virtual std::vector<std::string> Word(const std::string& json) { return {json}; }

  // What follows a value that is not a string.
  virtual Sequence AfterValue() { return {}; }
};

std::unique_ptr<Notation> MakeNotation(const GrammarPiece& piece, RuleSet& rules, Effort& effort);

}  // namespace cistern::pieces
