#include "scheduler/text/tokenizer/files/declared_tokens.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <string>
#include <utility>

namespace cistern::tokenizer {
namespace {

std::vector<std::string> KeysOf(const Setting& object) {
  return object.Keys().value_or(std::vector<std::string>());
}

// bos_token, eos_token and every other setting of that form, in transformers' order.
std::vector<Setting> NamedTokens(const Setting& files) {
  std::vector<std::string> names = {"bos_token", "eos_token", "unk_token", "sep_token",
                                    "pad_token", "cls_token", "mask_token"};
  for (std::string& key : KeysOf(files["tokenizer_config"])) {
    if (key.ends_with("_token") && std::ranges::count(names, key) == 0) {
      names.push_back(std::move(key));
    }
  }
  std::vector<Setting> tokens;
  tokens.reserve(names.size());
  for (const std::string& name : names) tokens.push_back(TokenSetting(files, name));
  return tokens;
}

// Reads the entries of added_tokens.json, except those whose id or text is already in `present`.
absl::StatusOr<std::vector<AddedToken>> ReadTokensByTexts(const Setting& file,
                                                          const AddedTokens& present) {
  ASSIGN_OR_RETURN(const std::vector<std::string> texts, file.Keys());
  std::vector<AddedToken> tokens;
  for (const std::string& text : texts) {
    ASSIGN_OR_RETURN(const TokenId id, file[text].AsTokenId());
    if (present.FindId(id) != nullptr || present.FindContent(text) != nullptr) continue;
    tokens.push_back({.id = id, .content = text, .normalized = true});
  }
  return tokens;
}

// Adds the token that a setting names to `declared` as a special token, unless it is in `present`.
// If it is already in `declared`, it becomes special only if `overrides` is set.
absl::Status AddSpecial(const Setting& setting, const AddedTokens& present, bool overrides,
                        std::vector<DeclaredToken>& declared) {
  const std::string text(ReadTokenText(setting).value_or(""));
  if (text.empty()) return absl::OkStatus();
  const auto earlier = std::ranges::find_if(
      declared, [&](const DeclaredToken& each) { return each.token.content == text; });
  if (earlier != declared.end()) {
    earlier->token.special = earlier->token.special || overrides;
    return absl::OkStatus();
  }
  if (present.FindContent(text) != nullptr) return absl::OkStatus();
  AddedToken token{.content = text};
  if (!setting.AsString().ok()) {
    ASSIGN_OR_RETURN(token, AddedToken::Read(setting));
    ASSIGN_OR_RETURN(token.normalized, setting["normalized"].AsBool(false));
  }
  token.special = true;
  declared.push_back({std::move(token)});
  return absl::OkStatus();
}

}  // namespace

bool HasOldLayout(const Setting& files) {
  return files["tokenizer_config"]["added_tokens_decoder"].is_null();
}

Setting TokenSetting(const Setting& files, std::string_view key) {
  Setting mapped = files["special_tokens_map"][key];
  if (HasOldLayout(files) && !mapped.is_null()) return mapped;
  return files["tokenizer_config"][key];
}

absl::StatusOr<std::string_view> ReadTokenText(const Setting& token) {
  const absl::StatusOr<std::string_view> text = token.AsString();
  return text.ok() ? text : token["content"].AsString();
}

std::vector<Setting> ExtraSpecialTokens(const Setting& files) {
  std::vector<Setting> tokens;
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    // Each is a list of tokens, or an object that names them.
    const Setting setting = TokenSetting(files, key);
    for (Setting& item : setting.AsList().value_or(std::vector<Setting>())) {
      tokens.push_back(std::move(item));
    }
    for (const std::string& name : KeysOf(setting)) tokens.push_back(setting[name]);
  }
  return tokens;
}

absl::StatusOr<std::vector<AddedToken>> ReadTokensByIds(const Setting& decoder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, decoder.Keys());
  std::vector<AddedToken> tokens;
  tokens.reserve(keys.size());
  for (const std::string& key : keys) {
    TokenId id = 0;
    if (!absl::SimpleAtoi(key, &id) || id < 0 || id >= kMaxVocabSize) {
      return Invalid("{} must have token ids under {} as its keys", decoder.path(), kMaxVocabSize);
    }
    ASSIGN_OR_RETURN(tokens.emplace_back(), AddedToken::Read(decoder[key]));
    tokens.back().id = id;
  }
  return tokens;
}

absl::StatusOr<std::vector<DeclaredToken>> ReadDeclaredTokens(const Setting& files,
                                                              const AddedTokens& present) {
  const bool is_old = HasOldLayout(files);
  ASSIGN_OR_RETURN(std::vector<AddedToken> listed,
                   is_old ? ReadTokensByTexts(files["added_tokens"], present)
                          : ReadTokensByIds(files["tokenizer_config"]["added_tokens_decoder"]));
  std::ranges::sort(listed, {}, &AddedToken::id);
  std::vector<DeclaredToken> declared;
  declared.reserve(listed.size());
  for (AddedToken& token : listed) {
    const TokenId id = token.id;
    declared.push_back({std::move(token), id});
  }
  for (const Setting& named : NamedTokens(files)) {
    // In the old layout, the tokenizer's own file stands in for added_tokens_decoder.
    const AddedToken* own = present.FindContent(ReadTokenText(named).value_or(""));
    if (is_old && own != nullptr) declared.push_back({*own});
    RETURN_IF_ERROR(AddSpecial(named, present, /*overrides=*/true, declared));
  }
  for (const Setting& extra : ExtraSpecialTokens(files)) {
    RETURN_IF_ERROR(AddSpecial(extra, present, /*overrides=*/is_old, declared));
  }
  // added_tokens.json has no flags. Its special tokens are matched as they are written.
  for (auto& [token, stated_id] : declared) {
    if (is_old && stated_id && token.special) token.normalized = false;
  }
  return declared;
}

}  // namespace cistern::tokenizer
