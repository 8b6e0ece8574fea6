// Translates the input as a schema, a regex or a GBNF grammar. Its first byte picks the settings.
#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>

#include "common/check.h"
#include "common/field_error.h"
#include "common/utf8.h"
#include "grammar/pieces/piece_format.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using cistern::GrammarPiece;
  if (size == 0) return 0;
  const auto format =
      cistern::PieceFormat({.kind = static_cast<GrammarPiece::Kind>(data[0] % 3),
                            .field = "field",
                            .text = std::string(data + 1, data + size),
                            .style = static_cast<GrammarPiece::Style>(data[0] / 3 % 3),
                            .strict = data[0] / 9 % 2 == 0,
                            .quote = "Token(1)"});
  if (format.ok()) {
    CISTERN_CHECK(format->at("grammar").get<std::string>().starts_with("root ::= "));
  } else {
    CISTERN_CHECK(cistern::FieldOf(format.status()) == "field");
    CISTERN_CHECK(cistern::IsValidUtf8(cistern::MessageOf(format.status())));
  }
  return 0;
}
