#include "grammar/match/suspect.h"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "common/grammars/protocol.h"
#include "grammar/confinement.h"

namespace cistern {
namespace {

// The words are made ready beforehand, as a signal handler may do little but write them.
// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
std::array<char, 64> last_words;
std::atomic<size_t> last_words_size = 0;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

void Die(int signal) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, last_words.data(), last_words_size);
  std::raise(signal);
}

}  // namespace

void Suspect::HandleFatalSignals() {
  static std::array<char, 64 * kKiB> handler_stack;  // The usual one may have overflowed.
  const stack_t stack{.ss_sp = handler_stack.data(), .ss_size = handler_stack.size()};
  sigaltstack(&stack, nullptr);

  struct sigaction action{};
  action.sa_handler = Die;
  action.sa_flags = static_cast<int>(SA_ONSTACK | SA_RESETHAND);
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL, SIGTRAP, SIGPROF}) {
    sigaction(signal, &action, nullptr);
  }
}

Suspect::Suspect(uint64_t request) {
  last_words_size = fmt::format_to_n(last_words.data(), last_words.size(), "{}{}\n",
                                     grammar_protocol::kCulpritPrefix, request)
                        .size;
  LimitCpuTime(std::chrono::seconds(1));
}

Suspect::~Suspect() {
  LimitCpuTime({});
  last_words_size = 0;
}

}  // namespace cistern
