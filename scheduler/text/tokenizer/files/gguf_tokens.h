// Reads the tokens of a GGUF file, and works out what each was in the model's own tokenizer.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/ids.h"
#include "common/model/gguf/gguf_file.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/string_list.h"

namespace cistern::tokenizer {

// Every error names the file.
struct GgufTokens {
  enum class Kind : uint8_t {
    kOrdinary,  // Comes from merging, or stands for a byte.
    kAdded,     // Is matched whole, before a text is split into words.
    kSpecial,   // Likewise, but not in a message's text.
    kUnused,    // Has no text. Converters pad the vocabulary to the model's size with these.
  };

  static absl::StatusOr<GgufTokens> Read(const GgufFile& file);

  // The tokens that end a reply: those that the file names as ends, and those that end a turn in
  // some well-known model, since converters do not keep a model's whole list.
  std::vector<TokenId> EndTokens() const;

  int size() const { return texts.size(); }

  StringList texts;         // By id. Valid UTF-8.
  std::vector<Kind> kinds;  // By id.

  // Under transformers' names, such as "bos_token". There are also "eot_token" and "eom_token",
  // which end a turn and a message.
  std::map<std::string, TokenId> named;
};

}  // namespace cistern::tokenizer
