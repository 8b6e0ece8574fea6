#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "common/status.h"
#include "scheduler/text/tokenizer/metaspace.h"
#include "scheduler/text/tokenizer/pattern.h"
#include "scheduler/text/tokenizer/setting.h"
#include "scheduler/text/tokenizer/vocabulary.h"

namespace cistern::tokenizer {

// Cuts a text into words, which no token spans. Immutable and thread-safe.
class PreTokenizer {
 public:
  using Visitor = absl::FunctionRef<absl::Status(std::string_view word)>;

  static absl::StatusOr<PreTokenizer> Read(const Setting& pre_tokenizer);

  // Where a text stands in the whole that is being encoded.
  struct Context {
    const char* start;  // Of the whole, or null if that came earlier.
    size_t max_bytes;   // The most that marking spaces may make of a piece.
  };

  // Visits the bytes of each word in turn, and stops at the visitor's first error. Each piece goes
  // through all the steps before the next is cut, so there is never a list of them.
  absl::Status ForEachWord(std::string_view text, Context context, Visitor visit) const {
    return Run(steps_, text, context, visit);
  }

  // What the model's tokens are made of: bytes if there is a ByteLevel step.
  Alphabet alphabet() const { return alphabet_; }

 private:
  // What becomes of a match.
  enum class Behavior : uint8_t {
    kIsolated,
    kRemoved,
    kMergedWithPrevious,
    kMergedWithNext,
    kContiguous,
  };

  struct Split {
    Pattern pattern;
    Behavior behavior;
    bool invert = false;

    // Whether two neighbouring parts belong to one piece.
    bool Joins(bool left_is_match, bool right_is_match) const;
    absl::Status Apply(std::string_view text, Visitor next) const;
  };
  struct AddPrefixSpace {};

  // Steps after ByteLevel see its spelling of the bytes, so these two go around them.
  struct Spell {};
  struct Unspell {};

  using Step = std::variant<Split, AddPrefixSpace, Spell, Unspell, Metaspace>;

  static absl::StatusOr<Behavior> ReadBehavior(const Setting& behavior);
  static absl::StatusOr<Split> ReadSplit(const Setting& step);
  absl::Status ReadByteLevel(const Setting& step);
  absl::Status ReadMetaspace(const Setting& step);

  static absl::Status Run(std::span<const Step> steps, std::string_view piece, Context context,
                          Visitor visit);

  std::vector<Step> steps_;
  Alphabet alphabet_ = Alphabet::kCharacters;
};

}  // namespace cistern::tokenizer
