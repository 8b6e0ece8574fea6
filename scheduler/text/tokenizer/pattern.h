#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <string_view>

#include "common/status.h"
#include "scheduler/text/tokenizer/setting.h"

struct pcre2_real_code_8;

namespace cistern::tokenizer {

// A regular expression, a fixed string or a class of characters, to search valid UTF-8 for.
// Immutable and thread-safe.
class Pattern {
 public:
  using CharacterTest = bool (*)(char32_t);
  using Visitor = absl::FunctionRef<absl::Status(std::string_view part, bool is_match)>;

  // Each character that passes the test is a match of its own.
  explicit Pattern(CharacterTest test) : test_(test) {}

  // `regex` is in the syntax of Oniguruma, the engine that the `tokenizers` library uses.
  static absl::StatusOr<Pattern> FromRegex(std::string_view regex);

  static absl::StatusOr<Pattern> FromString(std::string_view text);

  // Reads {"String": ...} or {"Regex": ...}.
  static absl::StatusOr<Pattern> Read(const Setting& setting);

  // Visits all of `text` in order: the matches, which may be empty, and what lies between them.
  // Stops at the visitor's first error. A search that takes too much time or memory is
  // OUT_OF_RANGE.
  absl::Status Partition(std::string_view text, Visitor visit) const;

 private:
  struct FreeCode {
    void operator()(pcre2_real_code_8* code) const;
  };

  explicit Pattern(pcre2_real_code_8* code) : code_(code) {}
  static absl::StatusOr<Pattern> Compile(std::string_view source, uint32_t options);

  absl::Status PartitionByCharacter(std::string_view text, Visitor visit) const;
  absl::Status PartitionByRegex(std::string_view text, Visitor visit) const;

  // One of the two is set.
  CharacterTest test_ = nullptr;
  std::unique_ptr<pcre2_real_code_8, FreeCode> code_;
};

}  // namespace cistern::tokenizer
