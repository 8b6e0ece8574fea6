// `cistern-grammar` compiles grammars and computes their masks for the scheduler that started it.
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <iostream>
#include <string_view>

#include "common/os/allocator.h"
#include "grammar/compile/compiler.h"
#include "grammar/server.h"

int main(int argc, char** argv) {
  struct stat output{};
  if (fstat(STDOUT_FILENO, &output) != 0 || !S_ISSOCK(output.st_mode)) {
    fmt::print(stderr, "cistern-grammar is started by cistern, and is of no use alone\n");
    return 2;
  }
  std::cerr.setstate(std::ios::badbit);  // XGrammar's warnings would quote clients' text.
  cistern::ConfigureAllocator();
  if (argc == 2 && std::string_view(argv[1]) == cistern::compiler::kFlag) {
    return cistern::compiler::Main();
  }
  return cistern::GrammarServer::Serve(cistern::Channel(cistern::Descriptor(STDOUT_FILENO),
                                                        cistern::grammar_protocol::kMaxCallBytes));
}
