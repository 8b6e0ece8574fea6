#include "scheduler/text/tokenizer/files/sentencepiece_stages.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "scheduler/text/tokenizer/decoder.h"
#include "scheduler/text/tokenizer/files/sentencepiece_file.h"
#include "scheduler/text/tokenizer/files/sentencepiece_settings.h"

namespace cistern::tokenizer {
namespace {

using Piece = SentencePieceFile::Piece;
using Type = SentencePieceFile::Type;

absl::StatusOr<Vocabulary> VocabularyOf(const std::vector<Piece>& pieces) {
  StringList spellings;
  for (const Piece& piece : pieces) spellings.Append(piece.text);
  std::vector<TokenId> ids(pieces.size());
  std::iota(ids.begin(), ids.end(), 0);
  return Vocabulary::Create(spellings, ids, Alphabet::kCharacters);
}

// Special tokens get no score and so are never merged. Otherwise merging could produce one from
// text that must stay plain.
absl::StatusOr<Bpe> ModelOf(const SentencePieceFile& file, Vocabulary vocabulary,
                            const std::map<TokenId, AddedToken>& added) {
  if (std::ranges::count(file.pieces, Type::kUnknown, &Piece::type) != 1) {
    return Invalid("must have exactly one piece of type UNKNOWN");
  }
  TokenId unknown = 0;
  std::vector<std::optional<float>> scores(file.pieces.size());
  for (TokenId id = 0; id < vocabulary.size(); ++id) {
    const Piece& piece = file.pieces[id];
    const bool is_special = added.contains(id) && added.at(id).special;
    if (piece.type == Type::kNormal && !is_special) scores[id] = piece.score;
    if (piece.type == Type::kUnknown) unknown = id;
  }
  return Bpe::FromScores(std::move(vocabulary), scores, unknown, file.byte_fallback);
}

// The Python class matches its added tokens in the text before normalizing. SentencePiece then
// matches the user-defined pieces after normalizing.
AddedTokens AddedTokensOf(const std::vector<Piece>& pieces, std::map<TokenId, AddedToken> listed,
                          const Decoder& decoder) {
  for (TokenId id = 0; id < std::ssize(pieces); ++id) {
    if (pieces[id].type != Type::kUserDefined) continue;
    listed.try_emplace(
        id, AddedToken{.id = id, .content = std::string(pieces[id].text), .normalized = true});
  }
  std::vector<AddedToken> tokens;
  tokens.reserve(listed.size());
  for (auto& [id, token] : listed) {
    token.normalized_content = token.content;
    token.bytes = decoder.BytesOf(token.content);
    tokens.push_back(std::move(token));
  }
  return AddedTokens(std::move(tokens));
}

}  // namespace

absl::StatusOr<Stages> StagesFromSentencePiece(std::string_view model, const Setting& files) {
  ASSIGN_OR_RETURN(const SentencePieceFile file, SentencePieceFile::Parse(model));
  ASSIGN_OR_RETURN(Vocabulary vocabulary, VocabularyOf(file.pieces));
  ASSIGN_OR_RETURN(SentencePieceSettings settings, SentencePieceSettings::Read(files, vocabulary));
  ASSIGN_OR_RETURN(Bpe bpe, ModelOf(file, std::move(vocabulary), settings.added_tokens));

  const PrependScheme prefix = file.add_dummy_prefix ? settings.prefix : PrependScheme::kNever;
  const Decoder decoder = Decoder::ForSentencePiece(prefix != PrependScheme::kNever);
  Stages stages{.model = std::move(bpe),
                .normalizer = Normalizer::ForSentencePiece(prefix),
                .added = AddedTokensOf(file.pieces, std::move(settings.added_tokens), decoder),
                .post_processor = std::move(settings.post_processor),
                .strips_leading_space = decoder.strips_leading_space()};
  for (const Piece& piece : file.pieces) {
    stages.decoded.Append(piece.type == Type::kControl ? "" : decoder.BytesOf(piece.text));
  }
  return stages;
}

}  // namespace cistern::tokenizer
