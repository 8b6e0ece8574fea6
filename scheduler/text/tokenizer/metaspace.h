// SentencePiece-style tokenizers write a mark for each space, and often put one before the text, so
// that its first word is spelled as any other.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/text/tokenizer/setting.h"

namespace cistern::tokenizer {

inline constexpr std::string_view kSpaceMark = "\u2581";

// Which of the parts that added tokens cut a text into get a prefix.
enum class Prefix : uint8_t { kNever, kFirst, kAlways };

constexpr bool GetsPrefix(Prefix prefix, bool starts_text) {
  return prefix == Prefix::kAlways || (prefix == Prefix::kFirst && starts_text);
}

// A step of a pre-tokenizer, or the step of a decoder that undoes it.
struct Metaspace {
  static absl::StatusOr<Metaspace> Read(const Setting& step);

  // Adds no prefix to a piece that starts with a space or a mark. Passing `max_bytes` is
  // OUT_OF_RANGE.
  absl::StatusOr<std::string> Apply(std::string_view piece, bool starts_text,
                                    size_t max_bytes) const;

  std::string mark;
  Prefix prefix = Prefix::kAlways;
};

}  // namespace cistern::tokenizer
