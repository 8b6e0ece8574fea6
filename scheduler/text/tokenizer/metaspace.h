// SentencePiece-style tokenizers replace each space by a mark, "▁". Many also put a mark before the
// text, so that its first word gets the same tokens as it would after a space.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/text/tokenizer/setting.h"

namespace cistern::tokenizer {

inline constexpr std::string_view kSpaceMark = "\u2581";

// Added tokens split a text into segments. This says which segments get a mark before them.
enum class PrependScheme : uint8_t { kNever, kFirst, kAlways };

constexpr bool GetsPrefix(PrependScheme prefix, bool starts_text) {
  return prefix == PrependScheme::kAlways || (prefix == PrependScheme::kFirst && starts_text);
}

// A step of a pre-tokenizer, or the step of a decoder that undoes it.
struct Metaspace {
  static absl::StatusOr<Metaspace> Read(const Setting& step);

  // Replaces each space by the mark. Adds no prefix to a piece that starts with a space or a mark.
  // A result of over `max_bytes` is OUT_OF_RANGE.
  absl::StatusOr<std::string> Apply(std::string_view piece, bool starts_text,
                                    size_t max_bytes) const;

  std::string mark;
  PrependScheme prefix = PrependScheme::kAlways;
};

}  // namespace cistern::tokenizer
