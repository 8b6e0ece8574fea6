#include "scheduler/engine/served_model.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "common/field_error.h"
#include "common/json_file.h"
#include "common/model/gguf/gguf_path.h"
#include "common/model/model_spec.h"
#include "scheduler/engine/gguf_generation.h"
#include "scheduler/engine/request/sampling_check.h"
#include "scheduler/text/chat/chat_config.h"
#include "scheduler/text/chat/chat_encoder.h"
#include "scheduler/text/reply/reply_format.h"

namespace cistern {
namespace {

using Json = nlohmann::json;

// Leaves `target` alone if the field is missing or null.
template <typename Number>
absl::Status ReadNumber(const Json& config, const char* field, std::optional<Number>& target) {
  const auto found = config.find(field);
  if (found == config.end() || found->is_null()) return absl::OkStatus();
  if (std::is_integral_v<Number> ? !found->is_number_integer() : !found->is_number()) {
    return InvalidField(field, "must be {}",
                        std::is_integral_v<Number> ? "an integer" : "a number");
  }
  target = found->get<Number>();
  return absl::OkStatus();
}

absl::Status ReadDefaults(const Json& config, ServedModel& model) {
  SamplingDraft draft;
  RETURN_IF_ERROR(ReadNumber(config, "temperature", draft.temperature));
  RETURN_IF_ERROR(ReadNumber(config, "top_p", draft.top_p));
  RETURN_IF_ERROR(ReadNumber(config, "top_k", draft.top_k));
  RETURN_IF_ERROR(ReadNumber(config, "min_p", draft.min_p));
  RETURN_IF_ERROR(ReadNumber(config, "repetition_penalty", draft.repetition_penalty));
  RETURN_IF_ERROR(ReadNumber(config, "max_new_tokens", draft.max_tokens));
  if (const Json do_sample = config.value("do_sample", Json()); do_sample == false) {
    draft.temperature = 0;
  } else if (!do_sample.is_null() && !do_sample.is_boolean()) {
    return FieldError("do_sample", "must be true or false");
  }

  ASSIGN_OR_RETURN(model.default_rules, CheckRules(draft, SamplingRules()));
  if (draft.max_tokens) {
    ASSIGN_OR_RETURN(model.default_max_tokens, CheckInteger("max_new_tokens", *draft.max_tokens, 1,
                                                            std::numeric_limits<int>::max()));
  }
  return absl::OkStatus();
}

// These would change what transformers generates. Each is listed with its neutral value.
void NoteUnappliedSettings(const Json& config, ServedModel& model) {
  constexpr std::pair<const char*, int> kSettings[] = {
      {"bad_words_ids", 0}, {"begin_suppress_tokens", 0}, {"epsilon_cutoff", 0},
      {"eta_cutoff", 0},    {"forced_bos_token_id", -1},  {"forced_eos_token_id", -1},
      {"min_length", 0},    {"min_new_tokens", 0},        {"no_repeat_ngram_size", 0},
      {"num_beams", 1},     {"penalty_alpha", 0},         {"sequence_bias", 0},
      {"stop_strings", 0},  {"suppress_tokens", 0},       {"typical_p", 1}};
  for (const auto& [name, neutral] : kSettings) {
    const Json value = config.value(name, Json());
    if (value.empty() || value == neutral) continue;
    model.notices.push_back(
        fmt::format("generation_config.json sets {}, which is not applied", name));
  }
}

// One id or a list of them. Ids that the model cannot produce are left out.
absl::Status ReadEndTokens(const Json& config, ServedModel& model) {
  for (const Json& id : config.value("eos_token_id", Json())) {
    if (!id.is_number_integer())
      return FieldError("eos_token_id", "must be an id or a list of ids");
    const auto token = id.get<int64_t>();
    if (token >= 0 && token < model.vocab_size) model.eos_tokens.push_back(token);
  }
  if (std::cmp_greater_equal(model.eos_tokens.size(), kMaxStopTokens)) {
    return FieldError("eos_token_id", "has too many ids");
  }
  return absl::OkStatus();
}

absl::Status ReadGgufGenerationSettings(const std::filesystem::path& path, ServedModel& model) {
  ASSIGN_OR_RETURN(const GgufFile file, GgufFile::OpenStart(path));
  ASSIGN_OR_RETURN(const Json config, ReadGenerationConfig(file, model.notices));
  RETURN_IF_ERROR(WithContext(ReadDefaults(config, model), path.string() + ": general.sampling"));
  return WithContext(ReadEndTokens(config, model), path.string());
}

absl::Status ReadGenerationSettings(const std::filesystem::path& model_dir, ServedModel& model) {
  ASSIGN_OR_RETURN(const std::optional<std::filesystem::path> gguf, FindGguf(model_dir));
  if (gguf) return ReadGgufGenerationSettings(*gguf, model);
  const std::filesystem::path path = model_dir / "generation_config.json";
  if (const absl::StatusOr<Json> config = ReadJsonObject(path); config.ok()) {
    RETURN_IF_ERROR(WithContext(ReadDefaults(*config, model), path.string()));
    RETURN_IF_ERROR(WithContext(ReadEndTokens(*config, model), path.string()));
    NoteUnappliedSettings(*config, model);
  } else if (!absl::IsNotFound(config.status())) {
    return config.status();
  }
  if (!model.eos_tokens.empty()) return absl::OkStatus();

  const std::filesystem::path fallback = model_dir / "config.json";
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(fallback));
  return WithContext(ReadEndTokens(config, model), fallback.string());
}

// Models that were tuned for chat often name the end of a turn only in their tokenizer's settings,
// or only in their template.
void AddEndOfTurnTokens(ServedModel& model) {
  const auto is_new = [&](std::optional<TokenId> token) {
    return token && *token < model.vocab_size &&
           std::ranges::count(model.eos_tokens, *token) == 0 &&
           std::cmp_less(model.eos_tokens.size(), kMaxStopTokens);
  };
  if (const auto eos = model.named_tokens.find("eos_token"); eos != model.named_tokens.end()) {
    const std::optional<TokenId> token = model.tokenizer->FindToken(eos->second);
    if (is_new(token)) model.eos_tokens.push_back(*token);
  }
  if (const auto token = model.chat_template->FindEndOfTurn(); is_new(token))
    model.end_of_turn = token;
}

}  // namespace

absl::StatusOr<ServedModel> LoadServedModel(const std::filesystem::path& model_dir,
                                            std::string name, const ModelSpec& spec,
                                            const ChatTemplateOptions& chat_options) {
  ServedModel model{.name = std::move(name), .family = spec.family, .vocab_size = spec.vocab_size};
  ASSIGN_OR_RETURN(model.tokenizer, Tokenizer::LoadFolder(model_dir, spec.vocab_size));
  model.notices = model.tokenizer->notices();
  ASSIGN_OR_RETURN(model.chat_template,
                   ChatTemplate::Load(model_dir, *model.tokenizer, chat_options));
  ASSIGN_OR_RETURN(ChatConfig config, ReadChatConfig(model_dir, chat_options.override_template));
  model.named_tokens = std::move(config.named_tokens);
  RETURN_IF_ERROR(ReadGenerationSettings(model_dir, model));
  if (!config.default_template || model.chat_template == nullptr) return model;

  if (config.default_template->text.find("messages") == std::string::npos) {
    return Invalid("{} is not a chat template: it never uses `messages`",
                   config.default_template->origin);
  }
  ASSIGN_OR_RETURN(model.reply_format,
                   ReplyFormat::Find(*model.chat_template, *model.tokenizer, chat_options));
  std::ranges::copy(model.reply_format->notices(), std::back_inserter(model.notices));
  model.chat_encoder = std::make_shared<ChatEncoder>(*model.chat_template, *model.tokenizer,
                                                     chat_options.override_template.has_value(),
                                                     model.reply_format->tool_prompt());
  if (!model.chat_encoder->checks_messages()) {
    model.notices.emplace_back("--chat-template does not write the text of any message");
  }
  AddEndOfTurnTokens(model);
  return model;
}

}  // namespace cistern
