#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "common/ids.h"
#include "common/status.h"

namespace cistern {

// What a model's folder says about chats.
struct ChatConfig {
  struct Source {
    std::string origin;  // Where it was found, for messages.
    std::string text;
  };

  std::optional<Source> default_template;
  std::optional<Source> tool_template;  // For chats with tools, where a model has one apart.
  std::map<std::string, std::string> named_tokens;

  // For a model that gives ids for the openings of turns in place of a template. The default
  // template is then one that needs their text under these names.
  std::map<std::string, TokenId> turn_tokens;
};

// Any of the files may be missing. `override_template` is a path, or a template if it has a tag.
absl::StatusOr<ChatConfig> ReadChatConfig(const std::filesystem::path& model_dir,
                                          const std::optional<std::string>& override_template);

}  // namespace cistern
