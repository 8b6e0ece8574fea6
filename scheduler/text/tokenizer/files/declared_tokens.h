// Reads the tokens that the settings files beside a tokenizer declare. Throughout this folder,
// `files` is a JSON object with the contents of each such file under its name without ".json", such
// as "tokenizer_config". Any of them may be missing.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/added_tokens.h"
#include "scheduler/text/tokenizer/setting.h"

namespace cistern::tokenizer {

// Whether tokenizer_config.json lacks "added_tokens_decoder". In that older layout,
// added_tokens.json and special_tokens_map.json hold the tokens.
bool HasOldLayout(const Setting& files);

// A setting such as "bos_token", from the file that transformers takes it from.
Setting TokenSetting(const Setting& files, std::string_view key);

// The text of a token that a setting gives either as a string or as an object with "content".
absl::StatusOr<std::string_view> ReadTokenText(const Setting& token);

// The tokens in "additional_special_tokens" and "extra_special_tokens".
std::vector<Setting> ExtraSpecialTokens(const Setting& files);

// The entries of "added_tokens_decoder", with their ids.
absl::StatusOr<std::vector<AddedToken>> ReadTokensByIds(const Setting& decoder);

struct DeclaredToken {
  AddedToken token;
  std::optional<TokenId> stated_id;
};

// The tokens that transformers adds to a tokenizer that already has those in `present`, in the
// order that it adds them.
absl::StatusOr<std::vector<DeclaredToken>> ReadDeclaredTokens(const Setting& files,
                                                              const AddedTokens& present);

}  // namespace cistern::tokenizer
