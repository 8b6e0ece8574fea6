// What grammars cost in memory, for the plan and for the processes that must keep to it.
#pragma once

#include <cstdint>

#include "common/units.h"

namespace cistern {

// The most that a Grammar may have in its texts.
inline constexpr int64_t kMaxGrammarBytes = 2 * kMiB;

// How the bound is divided between the grammar process and the two compilers that it may run at
// once. The kernel limits each one's address space to its share.
struct GrammarShares {
  static constexpr int64_t kProgramBytes = 12 * kMiB;  // Code, libraries and stack, in each share.
  static constexpr int64_t kSocketBytes = 2 * kMiB;    // The kernel's buffers between them all.
  static constexpr int64_t kBytesPerToken = 128;

  // With the least bound, there is room for a few dozen ordinary schemas.
  static constexpr GrammarShares Least(int vocab_size) {
    return {.vocabulary_bytes = RoundUp(kBytesPerToken * vocab_size, kMiB),
            .matching_bytes = 12 * kMiB + RoundUp(int64_t{64} * vocab_size, kMiB),
            .quick_compiler_bytes = kProgramBytes + 4 * kMiB,
            .patient_compiler_bytes = kProgramBytes + 16 * kMiB};
  }

  // `bound` is at least the least.
  static constexpr GrammarShares Within(int64_t bound, int vocab_size) {
    GrammarShares shares = Least(vocab_size);
    const int64_t spare_bytes = bound - shares.total_bytes();
    shares.matching_bytes += spare_bytes / 2;
    shares.patient_compiler_bytes += spare_bytes / 2;
    return shares;
  }

  constexpr int64_t process_bytes() const {
    return kProgramBytes + vocabulary_bytes + matching_bytes;
  }
  constexpr int64_t total_bytes() const {
    return process_bytes() + quick_compiler_bytes + patient_compiler_bytes + kSocketBytes;
  }

  int64_t vocabulary_bytes = 0;
  int64_t matching_bytes = 0;  // Compiled grammars, and each choice's place in its grammar.
  int64_t quick_compiler_bytes = 0;
  int64_t patient_compiler_bytes = 0;
};

// The least and the default for ServingLimits::grammar_process_bytes.
constexpr int64_t LeastGrammarProcessBytes(int vocab_size) {
  return GrammarShares::Least(vocab_size).total_bytes();
}
constexpr int64_t DefaultGrammarProcessBytes(int vocab_size) {
  return LeastGrammarProcessBytes(vocab_size) + 112 * kMiB +
         RoundUp(int64_t{512} * vocab_size, kMiB);
}

// What the scheduler holds in order to talk to the process: a vocabulary or a grammar on its way,
// and a record of each request. The masks that it has received are not counted here.
constexpr int64_t GrammarClientBytes(int vocab_size) {
  return 2 * kMaxGrammarBytes + 2 * kMiB + RoundUp(int64_t{16} * vocab_size, kMiB);
}

}  // namespace cistern
