#include "grammar/pieces/piece_format.h"

#include <nlohmann/json.hpp>

#include "common/field_error.h"

namespace cistern {

absl::StatusOr<nlohmann::json> PieceFormat(const GrammarPiece& piece) {
  if (piece.kind == GrammarPiece::Kind::kRegex) {
    return nlohmann::json{{"type", "regex"}, {"pattern", piece.text}};
  }
  if (piece.kind == GrammarPiece::Kind::kEbnf) {
    return nlohmann::json{{"type", "grammar"}, {"grammar", piece.text}};
  }
  const auto schema = nlohmann::json::parse(piece.text, nullptr, /*allow_exceptions=*/false);
  if (schema.is_discarded()) return FieldError(piece.field, "is not valid JSON");
  return nlohmann::json{{"type", "json_schema"},
                        {"json_schema", schema},
                        {"style", piece.style == GrammarPiece::Style::kJson ? "json" : "qwen_xml"}};
}

}  // namespace cistern
