#pragma once

#include <chrono>
#include <filesystem>
#include <memory>

#include "scheduler/engine/grammars/grammar_service.h"

namespace cistern {

class Log;
class Tokenizer;

// Where `cistern-grammar` is, if it is installed: beside this program.
std::filesystem::path GrammarProgram();

struct GrammarProcessOptions {
  int vocab_size = 0;        // The model's, which may be more than the tokenizer's.
  int64_t memory_bytes = 0;  // At least LeastGrammarProcessBytes.
  std::filesystem::path program = GrammarProgram();

  // A process that owes an answer, and says nothing for this long, is killed.
  std::chrono::milliseconds silence_timeout = std::chrono::seconds(10);

  // The wait after a failed start. It doubles with each further one.
  std::chrono::milliseconds restart_delay = std::chrono::milliseconds(100);
};

// Runs `cistern-grammar`, and talks to it on a thread of its own. Destroying the result kills the
// process, and no callback runs after that. The tokenizer and the log must outlive it.
std::unique_ptr<GrammarService> MakeGrammarProcess(const Tokenizer& tokenizer,
                                                   GrammarProcessOptions options, Log& log);

}  // namespace cistern
