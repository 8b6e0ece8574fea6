// What the scheduler and `cistern-grammar` say to each other, on a Channel that is the process's
// standard output. The scheduler first sends a Vocabulary, which is answered with a State.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/grammar.h"
#include "common/ids.h"
#include "common/status.h"
#include "common/units.h"

namespace cistern::grammar_protocol {

// A hash of a tenant and a grammar. Requests with the same one share a compiled grammar.
using Digest = std::array<uint8_t, 32>;

// An absl::Status, with the field that it names.
struct Outcome {
  static Outcome From(const absl::Status& status);

  // An INVALID_ARGUMENT that names no field is given `default_field`.
  absl::Status ToStatus(std::string_view default_field = {}) const;

  int32_t code = 0;
  std::string field;
  std::string problem;
};

// The field to name when a grammar fails as a whole: that of its longest piece, if it has any.
std::string_view MainFieldOf(const Grammar& grammar);

// From the scheduler.

struct Vocabulary {
  static constexpr int32_t kSpecial = -1;

  int64_t memory_bytes = 0;    // The bound of the process and its children.
  std::vector<int32_t> sizes;  // Each of the model's tokens' bytes, or kSpecial. 0 is no token.
  std::string bytes;
};

// Answered with Opened. The grammar itself is sent only when the process asks, so that one which is
// cached is not sent at all, and one which waits for a compiler is held only by the scheduler.
struct Open {
  uint64_t request = 0;
  Digest digest{};
  std::vector<TokenId> stop_tokens;
  bool was_open = false;  // As in GrammarOpening.
};

struct Source {
  Digest digest{};
  Grammar grammar;
};

struct Query {
  uint64_t request = 0;
  int32_t choice = 0;
  std::vector<TokenId> new_tokens;
};

// Each of these two is answered with a State.
struct Close {
  uint64_t request = 0;
};
struct Ping {};

using Call = std::variant<Vocabulary, Open, Source, std::vector<Query>, Close, Ping>;

// From the process.

using State = GrammarState;

struct SourceWanted {
  Digest digest{};
};

// A request that fails to open needs no Close.
struct Opened {
  uint64_t request = 0;
  Outcome outcome;
  State state;
};

struct Answers {
  struct Answer {
    uint64_t request = 0;
    int32_t choice = 0;
    uint32_t mask = 0;  // An index into `masks`, unless there is an error.
    Outcome outcome;
  };

  std::vector<std::vector<uint32_t>> masks;  // No two are equal.
  std::vector<Answer> answers;
  State state;
};

using Reply = std::variant<State, SourceWanted, Opened, Answers>;

inline constexpr int64_t kMaxCallBytes = 64 * kMiB;
inline constexpr int64_t kMaxReplyBytes = kMiB;

// If the process dies while it works for a request, it writes this and the id to standard error.
inline constexpr std::string_view kCulpritPrefix = "died while matching request ";

}  // namespace cistern::grammar_protocol
