// What a constrained reply must look like, in the form that the grammar process takes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace cistern {

// A part of a grammar that a client wrote. Only the grammar process parses it.
struct GrammarPiece {
  enum class Kind : uint8_t { kJsonSchema, kRegex, kEbnf };

  // How the object that a schema describes is written.
  enum class Style : uint8_t {
    kJson,
    kQwenXml,  // Each property as <parameter=NAME>VALUE</parameter>.
    kGemma,    // Bare keys, no white space, and raw strings between two of `quote`.
  };

  Kind kind = Kind::kJsonSchema;
  std::string field;  // The request's field that it came from, for errors.
  std::string text;
  Style style = Style::kJson;

  // If not, a schema's keyword that cannot be enforced is a hint to the model, and not an error.
  bool strict = true;

  std::string quote;  // For kGemma: a literal or a token, in XGrammar's EBNF.
};

struct Grammar {
  // The JSON of an XGrammar structural tag's `format`, in which {"type": "piece", "index": N}
  // stands for pieces[N].
  std::string structure;
  std::vector<GrammarPiece> pieces;

  int64_t memory_bytes() const {
    size_t bytes = sizeof(Grammar) + structure.capacity();
    for (const GrammarPiece& piece : pieces) {
      bytes +=
          sizeof(piece) + piece.field.capacity() + piece.text.capacity() + piece.quote.capacity();
    }
    return static_cast<int64_t>(bytes);
  }
};

// What the grammar process reports from its own accounting.
struct GrammarState {
  int pid = 0;  // 0 while there is no process.
  int num_requests = 0;
  int num_matchers = 0;  // One for each choice that has been asked about.
  int num_cached = 0;    // Compiled grammars that are kept for later requests.
  int64_t cached_bytes = 0;
};

}  // namespace cistern
