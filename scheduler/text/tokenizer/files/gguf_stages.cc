#include "scheduler/text/tokenizer/files/gguf_stages.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/model/formats/stored_tensor.h"
#include "common/utf8.h"
#include "scheduler/text/tokenizer/byte_alphabet.h"
#include "scheduler/text/tokenizer/decoder.h"
#include "scheduler/text/tokenizer/files/byte_level_styles.h"
#include "scheduler/text/tokenizer/files/gguf_tokens.h"

namespace cistern::tokenizer {
namespace {

using GgufKind = GgufTokens::Kind;
using Scores = std::vector<std::optional<float>>;

constexpr std::string_view kMergesKey = "tokenizer.ggml.merges";
constexpr std::string_view kScoresKey = "tokenizer.ggml.scores";

// Baichuan 2 has this many tokens. Unlike the first Baichuan it puts no space before a text, which
// its converter does not record.
constexpr int kBaichuan2Tokens = 125'696;

// The stages word their errors for a tokenizer.json.
template <typename T>
absl::StatusOr<T> InTermsOf(const GgufFile& file, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return Invalid("{}: {}", file.path().string(),
                 absl::StrReplaceAll(std::string(MessageOf(result.status())),
                                     {{"model.vocab", "tokenizer.ggml.tokens"},
                                      {"model.merges", "tokenizer.ggml.merges"}}));
}

absl::Status RefuseOtherNormalizers(const GgufFile& file) {
  for (const char* key :
       {"tokenizer.ggml.remove_extra_whitespaces", "tokenizer.ggml.normalizer.lowercase",
        "tokenizer.ggml.normalizer.strip_accents"}) {
    ASSIGN_OR_RETURN(const bool is_set, file.Flag(key, false));
    if (is_set) return Invalid("{}: {} is not supported", file.path().string(), key);
  }
  constexpr std::string_view kRules = "tokenizer.ggml.precompiled_charsmap";
  if (!file.Has(kRules) || file.Find(kRules)->count == 0) return absl::OkStatus();
  return Invalid("{}: {} is not supported", file.path().string(), kRules);
}

std::vector<AddedToken> ListAddedTokens(const GgufTokens& tokens, const Decoder& decoder) {
  std::vector<AddedToken> added;
  for (TokenId id = 0; id < tokens.size(); ++id) {
    const GgufKind kind = tokens.kinds[id];
    if (kind != GgufKind::kAdded && kind != GgufKind::kSpecial) continue;
    const std::string text(tokens.texts[id]);
    added.push_back({.id = id,
                     .content = text,
                     .normalized_content = text,
                     .bytes = decoder.BytesOf(text),
                     .special = kind == GgufKind::kSpecial});
  }
  added.shrink_to_fit();
  return added;
}

absl::StatusOr<PostProcessor> ReadBosAndEos(const GgufFile& file, const GgufTokens& tokens) {
  ASSIGN_OR_RETURN(const bool add_bos, GgufAddsBos(file));
  ASSIGN_OR_RETURN(const bool add_eos, file.Flag("tokenizer.ggml.add_eos_token", false));
  PostProcessor result;
  if (add_bos && tokens.named.contains("bos_token")) result.prefix = {tokens.named.at("bos_token")};
  if (add_eos && tokens.named.contains("eos_token")) result.suffix = {tokens.named.at("eos_token")};
  return result;
}

absl::StatusOr<ByteLevelStyle> ReadByteLevelStyle(const GgufFile& file,
                                                  std::string_view architecture) {
  ASSIGN_OR_RETURN(std::string name, file.Text("tokenizer.ggml.pre", "default"));
  // Files from before April 2024 name no style. These two architectures have only one.
  if (name == "default" && architecture == "gpt2") name = "gpt-2";
  if (name == "default" && architecture == "qwen2") name = "qwen2";
  if (name == "default") {
    return Invalid(
        "{}: tokenizer.ggml.pre does not say how a text is split into words; convert the model "
        "again with a current llama.cpp",
        file.path().string());
  }
  const ByteLevelStyle* found = ByteLevelStyle::Find(name);
  if (found == nullptr) {
    return Invalid("{}: tokenizer.ggml.pre: \"{}\" is not supported (supported: {})",
                   file.path().string(), Printable(name), ByteLevelStyle::ListNames());
  }
  ByteLevelStyle style = *found;
  ASSIGN_OR_RETURN(style.nfc, file.Flag("tokenizer.ggml.normalizer.nfc", style.nfc));
  return style;
}

// An added token is left out of the vocabulary, so that BPE cannot make it from text that must stay
// plain. It stays if BPE needs it: as a single byte, or for other bytes than those of its own text.
bool IsForByteLevelBpe(GgufKind kind, std::string_view text) {
  if (kind == GgufKind::kOrdinary || kind == GgufKind::kUnused) return kind == GgufKind::kOrdinary;
  const std::optional<std::string> bytes = ReadSpelling(text);
  return bytes && (bytes->size() == 1 || *bytes != text);
}

absl::StatusOr<ModelTables> ReadByteLevelTables(const GgufFile& file, const GgufTokens& tokens) {
  ModelTables tables;
  absl::flat_hash_set<std::string_view, std::hash<std::string_view>> left_out;
  for (TokenId id = 0; id < tokens.size(); ++id) {
    if (IsForByteLevelBpe(tokens.kinds[id], tokens.texts[id])) {
      tables.tokens.Append(tokens.texts[id]);
      tables.ids.push_back(id);
    } else {
      left_out.insert(tokens.texts[id]);
    }
  }
  int index = 0;
  std::string joined;
  RETURN_IF_ERROR(file.ForEachText(kMergesKey, [&](std::string_view merge) {
    const size_t space = merge.find(' ');
    if (space == std::string_view::npos || space != merge.rfind(' ') || !IsValidUtf8(merge)) {
      return Invalid("{}: {}[{}] must be two tokens with a space between", file.path().string(),
                     kMergesKey, index);
    }
    ++index;
    const std::string_view left = merge.substr(0, space);
    const std::string_view right = merge.substr(space + 1);
    joined.assign(left).append(right);
    if (!left_out.contains(left) && !left_out.contains(right) && !left_out.contains(joined)) {
      tables.merges.Append(left);
      tables.merges.Append(right);
    }
    return absl::OkStatus();
  }));
  return tables;
}

absl::StatusOr<Stages> ByteLevelStages(const GgufFile& file, std::string_view architecture,
                                       const GgufTokens& tokens) {
  ASSIGN_OR_RETURN(const ByteLevelStyle style, ReadByteLevelStyle(file, architecture));
  const nlohmann::json json = style.ToJson();
  const Setting steps(json);
  ASSIGN_OR_RETURN(ModelTables tables, ReadByteLevelTables(file, tokens));
  ASSIGN_OR_RETURN(Bpe model,
                   InTermsOf(file, Bpe::Read(steps["model"], std::move(tables), Alphabet::kBytes)));
  Stages stages{.model = std::move(model)};
  ASSIGN_OR_RETURN(stages.normalizer, Normalizer::Read(steps["normalizer"]));
  ASSIGN_OR_RETURN(stages.pre_tokenizer, PreTokenizer::Read(steps["pre_tokenizer"]));
  ASSIGN_OR_RETURN(const Decoder decoder, Decoder::Read(steps["decoder"], Alphabet::kBytes));
  stages.added = AddedTokens(ListAddedTokens(tokens, decoder));
  ASSIGN_OR_RETURN(stages.post_processor, ReadBosAndEos(file, tokens));
  return stages;
}

// By id. Only the pieces that merging makes or starts from have a score.
absl::StatusOr<Scores> ReadPieceScores(const GgufFile& file, const GgufTokens& tokens) {
  ASSIGN_OR_RETURN(const std::vector<float> stored, file.Numbers(kScoresKey));
  if (std::ssize(stored) != tokens.size() ||
      std::ranges::any_of(stored, [](float score) { return std::isnan(score); })) {
    return Invalid("{}: {} must have a number for each of the {} tokens", file.path().string(),
                   kScoresKey, tokens.size());
  }
  Scores scores(stored.size());
  std::optional<float> first;
  bool all_equal = true;
  for (TokenId id = 0; id < tokens.size(); ++id) {
    if (tokens.kinds[id] != GgufKind::kOrdinary || ReadFallbackByte(tokens.texts[id])) continue;
    scores[id] = stored[id];
    first = first.value_or(stored[id]);
    all_equal = all_equal && first == stored[id];
  }
  // A model that came with only a tokenizer.json is converted with one score for every piece. Its
  // merges were in the order of their pieces' ids.
  for (TokenId id = 0; all_equal && id < tokens.size(); ++id) {
    if (scores[id]) scores[id] = static_cast<float>(-id - 1);
  }
  return scores;
}

// SentencePiece matches its user-defined pieces whole, but converters store them as ordinary ones.
// They come before the first merged piece, and have a score of zero. So has that piece, which has
// two characters; and a user-defined piece as short as that comes out of merging anyway.
void RestoreUserDefinedPieces(const GgufTokens& tokens, const Decoder& decoder, Scores& scores,
                              std::vector<AddedToken>& added) {
  for (TokenId id = 0; id < tokens.size() && scores[id].value_or(0) == 0; ++id) {
    const std::string text(tokens.texts[id]);
    if (!scores[id] || CountCharacters(text) <= 2) continue;
    scores[id].reset();
    added.push_back({.id = id,
                     .content = text,
                     .normalized_content = text,
                     .bytes = decoder.BytesOf(text),
                     .normalized = true});
  }
}

absl::StatusOr<PrependScheme> ReadSpacePrefix(const GgufFile& file, std::string_view architecture,
                                              const GgufTokens& tokens) {
  const bool is_baichuan2 = architecture == "baichuan" && tokens.size() >= kBaichuan2Tokens;
  ASSIGN_OR_RETURN(const bool adds_space,
                   file.Flag("tokenizer.ggml.add_space_prefix", !is_baichuan2));
  if (!adds_space) return PrependScheme::kNever;
  // Mistral's templates write the space after [INST] themselves. Older files do not record that.
  std::string_view usual = "always";
  for (TokenId id = 0; id < tokens.size(); ++id) {
    if (tokens.kinds[id] == GgufKind::kSpecial && tokens.texts[id] == "[INST]") usual = "first";
  }
  constexpr std::string_view kKey = "tokenizer.ggml.metaspace.prepend_scheme";
  ASSIGN_OR_RETURN(const std::string scheme, file.Text(kKey, usual));
  if (scheme == "always") return PrependScheme::kAlways;
  if (scheme == "first") return PrependScheme::kFirst;
  if (scheme == "never") return PrependScheme::kNever;
  return Invalid("{}: {}: \"{}\" is not supported (supported: always, first, never)",
                 file.path().string(), kKey, Printable(scheme));
}

// Special tokens are left out, so that no character of a message can become one.
absl::StatusOr<Vocabulary> VocabularyOfPieces(const GgufTokens& tokens) {
  StringList spellings;
  std::vector<TokenId> ids;
  for (TokenId id = 0; id < tokens.size(); ++id) {
    if (tokens.kinds[id] == GgufKind::kSpecial || tokens.kinds[id] == GgufKind::kUnused) continue;
    spellings.Append(tokens.texts[id]);
    ids.push_back(id);
  }
  return Vocabulary::Create(spellings, ids, Alphabet::kCharacters);
}

absl::StatusOr<Stages> SentencePieceStages(const GgufFile& file, std::string_view architecture,
                                           const GgufTokens& tokens) {
  ASSIGN_OR_RETURN(const PrependScheme prefix, ReadSpacePrefix(file, architecture, tokens));
  const Decoder decoder = Decoder::ForSentencePiece(prefix != PrependScheme::kNever);
  std::vector<AddedToken> added = ListAddedTokens(tokens, decoder);
  // The format has no flags for tokens. Phi-3's markers swallow the white space after them.
  for (AddedToken& token : added) {
    token.rstrip = architecture == "phi3" && token.content != "<unk>" && token.content != "<s>" &&
                   token.content != "<|endoftext|>";
  }
  ASSIGN_OR_RETURN(Scores scores, ReadPieceScores(file, tokens));
  RestoreUserDefinedPieces(tokens, decoder, scores, added);

  ASSIGN_OR_RETURN(Vocabulary vocabulary, InTermsOf(file, VocabularyOfPieces(tokens)));
  const bool byte_fallback = vocabulary.FindBytes(SpellFallbackByte(0)).has_value();
  const auto unknown = tokens.named.find("unk_token");
  if (!byte_fallback && unknown == tokens.named.end()) {
    return Invalid("{}: the tokenizer has neither tokens for bytes nor an unknown token",
                   file.path().string());
  }
  ASSIGN_OR_RETURN(Bpe model, InTermsOf(file, Bpe::FromScores(std::move(vocabulary), scores,
                                                              byte_fallback ? 0 : unknown->second,
                                                              byte_fallback)));
  Stages stages{.model = std::move(model),
                .normalizer = Normalizer::ForSentencePiece(prefix),
                .added = AddedTokens(std::move(added)),
                .strips_leading_space = decoder.strips_leading_space()};
  for (TokenId id = 0; id < stages.model.vocabulary().size(); ++id) {
    stages.decoded.Append(decoder.BytesOf(stages.model.vocabulary().BytesOf(id)));
  }
  ASSIGN_OR_RETURN(stages.post_processor, ReadBosAndEos(file, tokens));
  return stages;
}

}  // namespace

absl::StatusOr<bool> GgufAddsBos(const GgufFile& file) {
  ASSIGN_OR_RETURN(const std::string model, file.Text("tokenizer.ggml.model"));
  ASSIGN_OR_RETURN(const std::string name, file.Text("tokenizer.ggml.pre", ""));
  const ByteLevelStyle* style = ByteLevelStyle::Find(name);
  return file.Flag("tokenizer.ggml.add_bos_token",
                   model == "llama" || (style != nullptr && style->adds_bos));
}

absl::StatusOr<Stages> StagesFromGguf(const GgufFile& file, int model_vocab_size) {
  ASSIGN_OR_RETURN(const std::string model, file.Text("tokenizer.ggml.model"));
  if (model != "gpt2" && model != "llama") {
    return Invalid("{}: tokenizer.ggml.model: \"{}\" is not supported (supported: gpt2, llama)",
                   file.path().string(), Printable(model));
  }
  RETURN_IF_ERROR(RefuseOtherNormalizers(file));
  ASSIGN_OR_RETURN(const std::string architecture, file.Text("general.architecture", ""));
  ASSIGN_OR_RETURN(const GgufTokens tokens, GgufTokens::Read(file));
  if (tokens.size() > model_vocab_size) {
    return Invalid("{}: tokenizer.ggml.tokens has {} tokens, but the model has only {}",
                   file.path().string(), tokens.size(), model_vocab_size);
  }
  return model == "gpt2" ? ByteLevelStages(file, architecture, tokens)
                         : SentencePieceStages(file, architecture, tokens);
}

}  // namespace cistern::tokenizer
