#pragma once

#include <string>
#include <string_view>

#include "common/status.h"
#include "scheduler/text/tokenizer/setting.h"
#include "scheduler/text/tokenizer/vocabulary.h"

namespace cistern::tokenizer {

// Turns a token's spelling into the bytes that it stands for. Only decoders that treat each token
// alone are supported, so that a later token never changes text that was already streamed.
class Decoder {
 public:
  static absl::StatusOr<Decoder> Read(const Setting& decoder, Alphabet alphabet);
  static Decoder ForSentencePiece(bool strips_leading_space);

  std::string BytesOf(std::string_view spelling) const;

  // Whether decoding a whole text removes a leading space, because encoding adds one.
  bool strips_leading_space() const { return strips_leading_space_; }

 private:
  absl::Status ReadReplace(const Setting& step);
  absl::Status ReadStrip(const Setting& step);

  Alphabet alphabet_ = Alphabet::kCharacters;
  std::string space_mark_;  // Empty if spaces stand for themselves.
  bool byte_fallback_ = false;
  bool strips_leading_space_ = false;
};

}  // namespace cistern::tokenizer
