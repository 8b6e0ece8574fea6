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

// Splits a text into words. No token spans two words. Immutable and thread-safe.
class PreTokenizer {
 public:
  using Visitor = absl::FunctionRef<absl::Status(std::string_view word)>;

  static absl::StatusOr<PreTokenizer> Read(const Setting& pre_tokenizer);

  // What a Metaspace step needs to know about the whole text that is being encoded.
  struct Context {
    const char* start;  // The first byte of the whole text, or null if this is a later segment.
    size_t max_bytes;   // The largest size of a piece once its spaces are replaced.
  };

  // Visits the bytes of each word in turn, and stops at the visitor's first error. Each piece goes
  // through all the steps before the next is split off, so no list of pieces is ever held.
  absl::Status ForEachWord(std::string_view text, Context context, Visitor visit) const {
    return Run(steps_, text, context, visit);
  }

  // What the model's tokens are made of: bytes if there is a ByteLevel step.
  Alphabet alphabet() const { return alphabet_; }

 private:
  // What a Split step does with each match of its pattern.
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

  // The steps that follow ByteLevel must see the text in the alphabet of byte_alphabet.h. These two
  // convert it before those steps and back after them.
  struct ToByteAlphabet {};
  struct FromByteAlphabet {};

  using Step = std::variant<Split, AddPrefixSpace, ToByteAlphabet, FromByteAlphabet, Metaspace>;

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
