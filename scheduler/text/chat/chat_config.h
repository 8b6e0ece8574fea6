#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "common/ids.h"
#include "common/status.h"

namespace cistern {

// What a model's folder or GGUF file says about chats.
struct ChatConfig {
  struct Source {
    std::string origin;  // Where it was found, for messages.
    std::string text;
  };

  std::optional<Source> default_template;
  std::optional<Source> tool_template;  // For chats with tools, if the model has a separate one.
  std::map<std::string, std::string> named_tokens;

  // Some models have no template, and only give the ids of the tokens that open each turn. They get
  // a built-in template, which reads the text of those tokens under these names.
  std::map<std::string, TokenId> turn_tokens;
};

// Any of the files may be missing. `override_template` is a path, or a template if it has a tag.
absl::StatusOr<ChatConfig> ReadChatConfig(const std::filesystem::path& model_dir,
                                          const std::optional<std::string>& override_template);

}  // namespace cistern
