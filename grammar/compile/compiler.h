// A compiler: a child of the grammar process that compiles one grammar and exits. It has no
// vocabulary and nothing of any other request, so a grammar that kills it harms nobody else.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "common/grammars/protocol.h"

namespace cistern::compiler {

inline constexpr char kFlag[] = "--compile";

// The one message that it receives.
struct Order {
  struct Limits {
    int64_t memory_bytes = 0;
    int64_t packed_bytes = 0;
    int32_t cpu_milliseconds = 0;
    int32_t niceness = 0;
  };

  Limits limits;

  // Whether to compile each piece alone first, so that a death can be laid on the right one.
  bool tries_each_piece = false;

  Grammar grammar;
};

// If it dies now, this field is the cause.
struct Working {
  std::string field;
};

struct Compiled {
  std::string packed_grammar;
};

using Report = std::variant<Working, Compiled, grammar_protocol::Outcome>;

// It exits with this if it needs more than either limit on bytes.
inline constexpr int kOutOfMemoryStatus = 3;

// The program's whole life, on a Channel that is its standard output. Returns its exit status.
int Main();

}  // namespace cistern::compiler
