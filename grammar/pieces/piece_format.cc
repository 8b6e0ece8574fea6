#include "grammar/pieces/piece_format.h"

#include <nlohmann/json.hpp>

#include "common/field_error.h"
#include "common/utf8.h"
#include "grammar/pieces/gbnf.h"
#include "grammar/pieces/schema/reader.h"
#include "grammar/pieces/schema/writer.h"
#include "grammar/pieces/text/regex.h"
#include "grammar/pieces/text/text_rules.h"

namespace cistern {
namespace pieces {
namespace {

// A schema that is not strict is translated again without each keyword that proves too costly.
constexpr size_t kMaxCostlyKeywords = 8;

absl::Status ErrorOf(const Refusal& refusal) {
  const auto& [path, keyword] = refusal.place;
  if (keyword.empty()) return Invalid("the schema at {} {}", path, refusal.problem);
  return Invalid("`{}` at {} {}", keyword, path, refusal.problem);
}

// XGrammar's own converter skips keywords and misreads others, so it is given only EBNF.
absl::StatusOr<std::string> TranslateSchema(const GrammarPiece& piece) {
  ASSIGN_OR_RETURN(const Document document, Document::Parse(piece.text));
  std::set<Place> dropped;
  while (true) {
    Workspace workspace(piece.strict);
    std::string ebnf = WriteSchema(ReadSchema(document, dropped, workspace), piece, workspace);
    const std::optional<Refusal>& refusal = workspace.refusal();
    if (!refusal) return ebnf;
    if (piece.strict || refusal->place.keyword.empty() || dropped.size() == kMaxCostlyKeywords ||
        !dropped.insert(refusal->place).second) {
      return ErrorOf(*refusal);
    }
  }
}

absl::StatusOr<std::string> TranslateRegex(std::string_view pattern) {
  Effort effort;
  RuleSet rules(effort);
  ASSIGN_OR_RETURN(const RegexNode regex, ParseRegex(pattern, effort));
  const Symbol root = TextRule({RegexAutomaton(regex, Extent::kWhole, Reading::kNarrow, effort)},
                               {}, rules, effort);
  if (effort.exhausted()) return Invalid("the regex is too large or complex to enforce");
  if (!rules.RemoveDeadEnds(root).empty()) return Invalid("no text matches the regex");
  return rules.Print(root);
}

absl::StatusOr<std::string> Translate(const GrammarPiece& piece) {
  if (!IsValidUtf8(piece.text)) return Invalid("is not valid UTF-8");
  switch (piece.kind) {
    case GrammarPiece::Kind::kJsonSchema:
      return TranslateSchema(piece);
    case GrammarPiece::Kind::kRegex:
      return TranslateRegex(piece.text);
    case GrammarPiece::Kind::kEbnf:
      return TranslateGbnf(piece.text);
  }
  return Invalid("is of no known kind");
}

}  // namespace
}  // namespace pieces

absl::StatusOr<nlohmann::json> PieceFormat(const GrammarPiece& piece) {
  absl::StatusOr<std::string> ebnf = pieces::Translate(piece);
  if (!ebnf.ok()) return FieldError(piece.field, MessageOf(ebnf.status()));
  return nlohmann::json{{"type", "grammar"}, {"grammar", *std::move(ebnf)}};
}

}  // namespace cistern
