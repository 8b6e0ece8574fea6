#include "scheduler/text/chat/chat_config.h"

#include <absl/strings/match.h>

#include <nlohmann/json.hpp>

#include "common/json_file.h"
#include "common/model/gguf/gguf_path.h"
#include "common/os/file.h"
#include "scheduler/text/tokenizer/files/gguf_stages.h"
#include "scheduler/text/tokenizer/files/gguf_tokens.h"

namespace cistern {
namespace {

using Json = nlohmann::json;
using Source = ChatConfig::Source;

// Baichuan's models have no template. This lays a chat out as their build_chat_input does.
constexpr const char* kTurnTokenTemplate = R"(
{%- for message in messages %}
  {%- if message.role == 'user' %}{{ user_token }}
  {%- elif message.role == 'assistant' %}{{ assistant_token }}
  {%- elif message.role != 'system' or not loop.first %}
    {{- raise_exception('this model takes one system message, then user and assistant messages') }}
  {%- endif %}
  {{- message.content }}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'assistant' %}{{ assistant_token }}{% endif %})";

absl::StatusOr<Json> ReadIfPresent(const std::filesystem::path& path) {
  absl::StatusOr<Json> json = ReadJsonObject(path);
  if (absl::IsNotFound(json.status())) return Json::object();
  return json;
}

const std::string* FindString(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : found->get_ptr<const std::string*>();
}

// A token is given as its text, or as an object with the text in "content".
void AddNamedTokens(const Json& object, std::map<std::string, std::string>& tokens) {
  for (const auto& [name, token] : object.items()) {
    const std::string* text =
        token.is_object() ? FindString(token, "content") : token.get_ptr<const std::string*>();
    if (name.ends_with("_token") && text != nullptr) tokens[name] = *text;
  }
}

// The setting is one template, or a list of {"name", "template"}.
absl::Status ReadSetting(const Json& setting, const std::string& origin, ChatConfig& config) {
  if (setting.is_null()) return absl::OkStatus();
  if (setting.is_string()) {
    config.default_template = Source{origin, setting.get<std::string>()};
    return absl::OkStatus();
  }
  if (!setting.is_array()) return Invalid("{} must be a string or a list", origin);
  for (const Json& entry : setting) {
    const std::string* name = FindString(entry, "name");
    const std::string* text = FindString(entry, "template");
    if (name == nullptr || text == nullptr) {
      return Invalid("{}: each entry needs a name and a template", origin);
    }
    const Source source{fmt::format("{} '{}'", origin, *name), *text};
    if (*name == "default") config.default_template = source;
    if (*name == "tool_use") config.tool_template = source;
  }
  if (config.default_template) return absl::OkStatus();
  return Invalid("{} has no template named 'default'; give one with --chat-template", origin);
}

absl::Status ReadOverride(const std::string& argument, ChatConfig& config) {
  if (argument.find("{{") != std::string::npos || argument.find("{%") != std::string::npos) {
    config.default_template = Source{"--chat-template", argument};
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> text = ReadTextFile(argument);
  if (!text.ok()) {
    return WithContext(text.status(), "--chat-template is neither a template nor a readable file");
  }
  // Another model's tokenizer_config.json or chat_template.json.
  if (absl::StatusOr<Json> wrapper = ParseJsonObject(*text); wrapper.ok()) {
    RETURN_IF_ERROR(ReadSetting((*wrapper)["chat_template"], argument + ": chat_template", config));
    if (!config.default_template)
      return Invalid("{} is JSON, with no chat_template in it", argument);
    return absl::OkStatus();
  }
  config.default_template = Source{argument, *std::move(text)};
  return absl::OkStatus();
}

absl::Status ReadTurnTokens(const std::filesystem::path& path, ChatConfig& config) {
  ASSIGN_OR_RETURN(Json settings, ReadIfPresent(path));
  const Json user = settings["user_token_id"];
  const Json assistant = settings["assistant_token_id"];
  if (!user.is_number_unsigned() || !assistant.is_number_unsigned()) return absl::OkStatus();
  config.turn_tokens = {{"user_token", user.get<TokenId>()},
                        {"assistant_token", assistant.get<TokenId>()}};
  config.default_template = Source{path.string(), kTurnTokenTemplate};
  return absl::OkStatus();
}

// llama.cpp adds BOS to a chat as it does to a text prompt. Exporters such as Unsloth rely on that,
// and remove BOS from the template.
void AddBosIfLeftOut(const ChatConfig& config, std::string& source) {
  const auto bos = config.named_tokens.find("bos_token");
  if (bos == config.named_tokens.end()) return;
  if (absl::StrContains(source, bos->first) || absl::StrContains(source, bos->second)) return;
  source.insert(0, "{{ bos_token }}");
}

absl::StatusOr<ChatConfig> ReadGgufChatConfig(const std::filesystem::path& path,
                                              const std::optional<std::string>& override_template) {
  ASSIGN_OR_RETURN(const GgufFile file, GgufFile::OpenStart(path));
  ASSIGN_OR_RETURN(const tokenizer::GgufTokens tokens, tokenizer::GgufTokens::Read(file));
  ChatConfig config;
  for (const auto& [name, id] : tokens.named) config.named_tokens[name] = tokens.texts[id];
  if (override_template) {
    RETURN_IF_ERROR(ReadOverride(*override_template, config));
    return config;
  }
  ASSIGN_OR_RETURN(const bool adds_bos, tokenizer::GgufAddsBos(file));
  for (const auto& [key, source] :
       {std::pair("tokenizer.chat_template", &config.default_template),
        std::pair("tokenizer.chat_template.tool_use", &config.tool_template)}) {
    ASSIGN_OR_RETURN(std::string text, file.Text(key, ""));
    if (text.empty()) continue;
    if (adds_bos) AddBosIfLeftOut(config, text);
    *source = Source{fmt::format("{}: {}", path.string(), key), std::move(text)};
  }
  if (config.default_template || !file.Has("tokenizer.chat_templates")) return config;
  return Invalid("{}: none of its chat templates is the default; give one with --chat-template",
                 path.string());
}

}  // namespace

absl::StatusOr<ChatConfig> ReadChatConfig(const std::filesystem::path& model_dir,
                                          const std::optional<std::string>& override_template) {
  ASSIGN_OR_RETURN(const std::optional<std::filesystem::path> gguf, FindGguf(model_dir));
  if (gguf) return ReadGgufChatConfig(*gguf, override_template);
  const std::filesystem::path settings_path = model_dir / "tokenizer_config.json";
  ASSIGN_OR_RETURN(Json settings, ReadIfPresent(settings_path));
  ChatConfig config;
  AddNamedTokens(settings, config.named_tokens);
  if (settings["extra_special_tokens"].is_object()) {
    AddNamedTokens(settings["extra_special_tokens"], config.named_tokens);
  }
  // As in transformers, this older file overrides a tokenizer_config.json of the older format.
  ASSIGN_OR_RETURN(const Json token_map, ReadIfPresent(model_dir / "special_tokens_map.json"));
  if (!settings.contains("added_tokens_decoder")) AddNamedTokens(token_map, config.named_tokens);

  if (override_template) {
    RETURN_IF_ERROR(ReadOverride(*override_template, config));
    return config;
  }
  // A byte order mark stays in the model's own template, as it does in transformers.
  const std::filesystem::path template_path = model_dir / "chat_template.jinja";
  absl::StatusOr<std::string> file = ReadFile(template_path);
  if (absl::IsNotFound(file.status())) {
    const std::string origin = settings_path.string() + ": chat_template";
    RETURN_IF_ERROR(ReadSetting(settings["chat_template"], origin, config));
    if (!config.default_template) {
      RETURN_IF_ERROR(ReadTurnTokens(model_dir / "generation_config.json", config));
    }
    return config;
  }
  RETURN_IF_ERROR(file.status());
  config.default_template = Source{template_path.string(), *std::move(file)};
  return config;
}

}  // namespace cistern
