#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "common/units.h"

namespace cistern::tokenizer {

// A tokenizer.model: SentencePiece's ModelProto, in protobuf's wire format.
//
// The SentencePiece library cannot read it for us. It exports a copy of an older protobuf, so a
// program that links it beside gRPC aborts before main. protobuf's own parser is not used because
// it builds every piece before their number can be checked.
struct SentencePieceFile {
  // Finding a piece's merges takes time that grows with the square of its length.
  static constexpr size_t kMaxPieceBytes = 8 * kKiB;

  enum class Type : uint8_t {
    kNormal = 1,
    kUnknown = 2,
    kControl = 3,      // No text encodes as it.
    kUserDefined = 4,  // Is matched whole, like an added token.
    kByte = 6,
  };
  struct Piece {
    std::string_view text;  // Valid UTF-8, and not empty. A view into the file's bytes.
    float score = 0;
    Type type = Type::kNormal;
  };

  // Accepts a BPE model whose normalizer changes nothing but spaces. For any other, the error names
  // the setting that is not supported.
  static absl::StatusOr<SentencePieceFile> Parse(std::string_view bytes);

  std::vector<Piece> pieces;  // By id.
  bool byte_fallback = false;
  bool add_dummy_prefix = true;
};

}  // namespace cistern::tokenizer
