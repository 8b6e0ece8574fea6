#include "scheduler/text/tokenizer/files/model_folder.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "common/json_file.h"
#include "common/model/gguf/gguf_path.h"
#include "common/os/file.h"
#include "scheduler/text/tokenizer/files/declared_tokens.h"
#include "scheduler/text/tokenizer/files/gguf_stages.h"
#include "scheduler/text/tokenizer/files/json_stages.h"
#include "scheduler/text/tokenizer/files/sentencepiece_stages.h"
#include "scheduler/text/tokenizer/files/vocab_files.h"

namespace cistern::tokenizer {
namespace {

// Reads the settings files into one object, as declared_tokens.h describes `files`.
absl::StatusOr<nlohmann::json> ReadSettings(const std::filesystem::path& dir) {
  nlohmann::json files = nlohmann::json::object();
  for (const std::string name :
       {"tokenizer_config", "special_tokens_map", "added_tokens", "generation_config"}) {
    if (name == "added_tokens" && !HasOldLayout(Setting(files))) continue;
    absl::StatusOr<nlohmann::json> file = ReadJsonObject(dir / (name + ".json"));
    if (absl::IsNotFound(file.status())) continue;
    ASSIGN_OR_RETURN(files[name], std::move(file));
  }
  return files;
}

}  // namespace

absl::StatusOr<Stages> ReadStages(const std::filesystem::path& dir, int model_vocab_size) {
  ASSIGN_OR_RETURN(const std::optional<std::filesystem::path> gguf, FindGguf(dir));
  if (gguf) {
    ASSIGN_OR_RETURN(const GgufFile file, GgufFile::OpenStart(*gguf));
    return StagesFromGguf(file, model_vocab_size);
  }
  ASSIGN_OR_RETURN(nlohmann::json files, ReadSettings(dir));
  const auto with_file_name = [&](const char* name,
                                  absl::StatusOr<Stages> stages) -> absl::StatusOr<Stages> {
    if (!stages.ok()) return WithContext(stages.status(), (dir / name).string());
    return stages;
  };
  absl::StatusOr<std::string> json = ReadTextFile(dir / "tokenizer.json");
  if (!absl::IsNotFound(json.status())) {
    RETURN_IF_ERROR(json.status());
    return with_file_name("tokenizer.json",
                          StagesFromJson(TokenizerFile::ParseAndFree(*std::move(json)),
                                         Setting(files), model_vocab_size));
  }
  const absl::StatusOr<std::string> model = ReadFile(dir / "tokenizer.model");
  if (!absl::IsNotFound(model.status())) {
    RETURN_IF_ERROR(model.status());
    return with_file_name("tokenizer.model", StagesFromSentencePiece(*model, Setting(files)));
  }
  if (std::error_code error; !exists(dir / "vocab.json", error)) {
    return absl::NotFoundError(
        fmt::format("{}, and there is no tokenizer.model or vocab.json", MessageOf(json.status())));
  }
  ASSIGN_OR_RETURN(TokenizerFile file, ReadVocabFiles(dir, files));
  return with_file_name("vocab.json",
                        StagesFromJson(std::move(file), Setting(files), model_vocab_size));
}

}  // namespace cistern::tokenizer
