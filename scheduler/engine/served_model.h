#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/sampling_params.h"
#include "common/status.h"
#include "scheduler/text/chat/chat_template.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {

class ChatEncoder;
class ReplyFormat;
struct ModelSpec;

// All that the scheduler knows of a model. It never sees the weights.
struct ServedModel {
  std::string name;         // What clients call it.
  std::string family;       // config.json's model_type.
  std::string fingerprint;  // The same for the same files, under any name. Set by HostedModel.
  int vocab_size = 0;       // Rows of the output head. The tokenizer may know fewer ids.
  std::unique_ptr<const Tokenizer> tokenizer;
  std::unique_ptr<const ChatTemplate> chat_template;  // Null if the model has none.
  std::shared_ptr<const ChatEncoder> chat_encoder;    // For that template.
  std::shared_ptr<const ReplyFormat> reply_format;    // How it writes reasoning and calls.
  std::map<std::string, std::string> named_tokens;    // Such as {"bos_token", "<s>"}.
  std::vector<TokenId> eos_tokens;
  std::optional<TokenId> end_of_turn;  // One more end token, used only for chats.
  SamplingRules default_rules;
  std::optional<int> default_max_tokens;
  std::vector<std::string> notices;  // Settings in its files that are not applied.

  // Whether a request's unknown fields are dropped, and not refused. Set by HostedModel.
  bool ignore_unknown_fields = false;
};

// Reads the tokenizer, the chat template and the generation settings in a model's folder, or in
// the header of its GGUF file. An error names the file.
absl::StatusOr<ServedModel> LoadServedModel(const std::filesystem::path& model_dir,
                                            std::string name, const ModelSpec& spec,
                                            const ChatTemplateOptions& chat_options);

}  // namespace cistern
