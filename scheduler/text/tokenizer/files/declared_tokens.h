// The tokens that the JSON files beside a tokenizer declare. `files` has each file's contents under
// its name, less ".json". Any may be missing.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/added_tokens.h"
#include "scheduler/text/tokenizer/setting.h"

namespace cistern::tokenizer {

// Before there was an added_tokens_decoder, two other files held the tokens.
bool HasOldLayout(const Setting& files);

// A setting such as "bos_token", from the file that transformers takes it from.
Setting TokenSetting(const Setting& files, std::string_view key);

// A token is given as its text, or as an object.
absl::StatusOr<std::string_view> ReadTokenText(const Setting& token);

// The tokens in "additional_special_tokens" and "extra_special_tokens".
std::vector<Setting> ExtraSpecialTokens(const Setting& files);

// The entries of "added_tokens_decoder", with their ids.
absl::StatusOr<std::vector<AddedToken>> ReadTokensByIds(const Setting& decoder);

struct DeclaredToken {
  AddedToken token;
  std::optional<TokenId> stated_id;
};

// What transformers adds to a tokenizer that has the tokens `present`, in the order that it does.
absl::StatusOr<std::vector<DeclaredToken>> ReadDeclaredTokens(const Setting& files,
                                                              const AddedTokens& present);

}  // namespace cistern::tokenizer
