#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace cistern {

// What an answer must look like, as a client asked for it.
struct Constraint {
  enum class Kind : uint8_t { kJsonObject, kJsonSchema, kRegex, kChoice, kEbnf };

  Kind kind = Kind::kJsonObject;
  std::string field;                 // The request's field that it came from, for errors.
  std::string text;                  // The schema, the pattern or the grammar.
  std::vector<std::string> choices;  // For kChoice.
};

}  // namespace cistern
