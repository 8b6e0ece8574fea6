#include "scheduler/engine/gguf_generation.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "scheduler/text/tokenizer/files/gguf_tokens.h"

namespace cistern {

absl::StatusOr<nlohmann::json> ReadGenerationConfig(const GgufFile& file,
                                                    std::vector<std::string>& notices) {
  constexpr std::pair<const char*, const char*> kNumbers[] = {
      {"general.sampling.temp", "temperature"},
      {"general.sampling.top_p", "top_p"},
      {"general.sampling.min_p", "min_p"},
      {"general.sampling.penalty_repeat", "repetition_penalty"}};
  nlohmann::json config = nlohmann::json::object();
  for (const auto& [key, field] : kNumbers) {
    if (!file.Has(key)) continue;
    ASSIGN_OR_RETURN(config[field], file.Number(key));
  }
  if (constexpr std::string_view kTopK = "general.sampling.top_k"; file.Has(kTopK)) {
    ASSIGN_OR_RETURN(config["top_k"], file.Integer(kTopK));
  }

  // Each is listed with its neutral value. A penalty's window of -1 is the whole context.
  constexpr std::pair<const char*, double> kUnapplied[] = {{"general.sampling.mirostat", 0},
                                                           {"general.sampling.xtc_probability", 0},
                                                           {"general.sampling.penalty_last_n", -1}};
  const auto note = [&](const char* key) {
    notices.push_back(
        fmt::format("{} sets {}, which is not applied", file.path().filename().string(), key));
  };
  for (const auto& [key, neutral] : kUnapplied) {
    ASSIGN_OR_RETURN(const double value, file.Number(key, neutral));
    if (value != neutral) note(key);
  }
  if (constexpr const char* kOrder = "general.sampling.sequence"; file.Has(kOrder)) note(kOrder);
  if (constexpr const char* kBans = "tokenizer.ggml.suppress_tokens"; file.Has(kBans)) note(kBans);

  ASSIGN_OR_RETURN(const tokenizer::GgufTokens tokens, tokenizer::GgufTokens::Read(file));
  config["eos_token_id"] = tokens.EndTokens();
  return config;
}

}  // namespace cistern
