#include "scheduler/text/tokenizer/files/sentencepiece_settings.h"

#include <absl/container/flat_hash_map.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "scheduler/text/tokenizer/files/declared_tokens.h"

namespace cistern::tokenizer {
namespace {

// The supported Python tokenizer classes. Each splits a text at its added tokens, hands the parts
// to SentencePiece, and by default adds BOS. Another class may do more, in code that is not run
// here.
constexpr std::array<std::string_view, 4> kClasses = {"BaichuanTokenizer", "BaiChuanTokenizer",
                                                      "InternLM2Tokenizer", "LlamaTokenizer"};

// The settings that name a special token, each with the default text that those classes give it.
constexpr std::pair<std::string_view, std::string_view> kNamedTokens[] = {
    {"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}, {"sep_token", ""},
    {"pad_token", ""},    {"cls_token", ""},     {"mask_token", ""}};

absl::StatusOr<std::string_view> ReadClass(const Setting& setting) {
  if (setting.is_null()) return "";
  ASSIGN_OR_RETURN(std::string_view name, setting.AsString());
  if (name.ends_with("Fast")) name.remove_suffix(4);
  if (std::ranges::count(kClasses, name) > 0) return name;
  return Invalid("{} (supported: {})", MessageOf(setting.Unsupported()), fmt::join(kClasses, ", "));
}

absl::StatusOr<PrependScheme> ReadLlamaPrependScheme(const Setting& config) {
  ASSIGN_OR_RETURN(const bool add_prefix_space, config["add_prefix_space"].AsBool(true));
  ASSIGN_OR_RETURN(const bool legacy, config["legacy"].AsBool(true));
  if (!add_prefix_space) return PrependScheme::kNever;
  return legacy ? PrependScheme::kAlways : PrependScheme::kFirst;
}

// Gives added tokens their ids, as transformers does.
class AddedTokenList {
 public:
  explicit AddedTokenList(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  // From {"id": token}.
  absl::Status AddByIds(const Setting& setting) {
    ASSIGN_OR_RETURN(std::vector<AddedToken> listed, ReadTokensByIds(setting));
    for (AddedToken& token : listed) {
      const TokenId id = token.id;
      token.normalized = false;
      token.between_spaces = std::exchange(token.single_word, false);
      Put(id, std::move(token));
    }
    return absl::OkStatus();
  }

  // From {"text": id}.
  absl::Status AddByTexts(const Setting& setting) {
    ASSIGN_OR_RETURN(const std::vector<std::string> texts, setting.Keys());
    for (const std::string& text : texts) {
      ASSIGN_OR_RETURN(const TokenId id, setting[text].AsTokenId());
      Put(id, {.content = text});
    }
    return absl::OkStatus();
  }

  // Marks a token as special. If it is neither an added token nor a piece, it gets the next id.
  TokenId AddSpecial(const std::string& content) {
    TokenId id = std::max(vocabulary_.size(), tokens_.empty() ? 0 : tokens_.rbegin()->first + 1);
    if (const auto listed = ids_.find(content); listed != ids_.end()) {
      id = listed->second;
    } else {
      id = vocabulary_.FindSpelling(content).value_or(id);
      if (!tokens_.contains(id)) Put(id, {.content = content});
    }
    tokens_.at(id).special = true;
    return id;
  }

  // Adds the special token that a setting such as bos_token names. Returns nothing if the setting
  // is empty and `default_text` is not a piece. As in transformers 5, flags such as `single_word`
  // have an effect only in added_tokens_decoder.
  absl::StatusOr<std::optional<TokenId>> AddNamed(const Setting& setting,
                                                  std::string_view default_text) {
    if (setting.is_empty()) {
      if (!vocabulary_.FindSpelling(default_text)) return std::nullopt;
      return AddSpecial(std::string(default_text));
    }
    ASSIGN_OR_RETURN(const std::string_view content, ReadTokenText(setting));
    return AddSpecial(std::string(content));
  }

  // Baichuan starts each turn of a chat with an ordinary piece. Making those pieces special keeps a
  // message's text from forging a turn.
  absl::Status AddTurnMarker(const Setting& setting) {
    if (setting.is_null()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const TokenId id, setting.AsTokenId());
    if (id < vocabulary_.size()) AddSpecial(std::string(vocabulary_.BytesOf(id)));
    return absl::OkStatus();
  }

  std::map<TokenId, AddedToken> Take() && { return std::move(tokens_); }

 private:
  void Put(TokenId id, AddedToken token) {
    token.id = ids_[token.content] = id;
    tokens_[id] = std::move(token);
  }

  const Vocabulary& vocabulary_;
  std::map<TokenId, AddedToken> tokens_;
  absl::flat_hash_map<std::string, TokenId> ids_;
};

}  // namespace

absl::StatusOr<SentencePieceSettings> SentencePieceSettings::Read(const Setting& files,
                                                                  const Vocabulary& vocabulary) {
  const Setting config = files["tokenizer_config"];
  SentencePieceSettings settings;
  ASSIGN_OR_RETURN(const std::string_view class_name, ReadClass(config["tokenizer_class"]));
  if (class_name == "LlamaTokenizer") {
    ASSIGN_OR_RETURN(settings.prefix, ReadLlamaPrependScheme(config));
  }

  // Before there was an added_tokens_decoder, two other files held the tokens.
  AddedTokenList tokens(vocabulary);
  RETURN_IF_ERROR(HasOldLayout(files) ? tokens.AddByTexts(files["added_tokens"])
                                      : tokens.AddByIds(config["added_tokens_decoder"]));

  ASSIGN_OR_RETURN(const bool add_bos, config["add_bos_token"].AsBool(true));
  ASSIGN_OR_RETURN(const bool add_eos, config["add_eos_token"].AsBool(false));
  for (const auto& [name, default_text] : kNamedTokens) {
    ASSIGN_OR_RETURN(const std::optional<TokenId> id,
                     tokens.AddNamed(TokenSetting(files, name), default_text));
    if (id && add_bos && name == "bos_token") settings.post_processor.prefix = {*id};
    if (id && add_eos && name == "eos_token") settings.post_processor.suffix = {*id};
  }
  for (const Setting& extra : ExtraSpecialTokens(files)) {
    RETURN_IF_ERROR(tokens.AddNamed(extra, "").status());
  }
  RETURN_IF_ERROR(tokens.AddTurnMarker(files["generation_config"]["user_token_id"]));
  RETURN_IF_ERROR(tokens.AddTurnMarker(files["generation_config"]["assistant_token_id"]));
  settings.added_tokens = std::move(tokens).Take();
  return settings;
}

}  // namespace cistern::tokenizer
