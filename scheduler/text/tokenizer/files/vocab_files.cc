#include "scheduler/text/tokenizer/files/vocab_files.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "common/json_file.h"
#include "common/os/file.h"
#include "scheduler/text/tokenizer/files/byte_level_styles.h"

namespace cistern::tokenizer {
namespace {

using Json = nlohmann::json;

// vocab.json and merges.txt do not say how a text is split into words. That depends on their
// tokenizer class in transformers.
enum class TokenizerClass : uint8_t { kGpt2, kQwen2 };

absl::StatusOr<TokenizerClass> ReadClass(const std::filesystem::path& dir, const Setting& config) {
  ASSIGN_OR_RETURN(const Json model_config, ReadJsonObject(dir / "config.json"));
  const Setting model(model_config);
  const Setting stated =
      config["tokenizer_class"].is_null() ? model["tokenizer_class"] : config["tokenizer_class"];
  std::string_view name = (stated.is_null() ? model["model_type"] : stated).AsString().value_or("");
  if (name.ends_with("Fast")) name.remove_suffix(4);
  if (name == "GPT2Tokenizer" || name == "gpt2") return TokenizerClass::kGpt2;
  if (name == "Qwen2Tokenizer" || name == "qwen2" || name == "qwen3") return TokenizerClass::kQwen2;
  return Invalid(
      "{}: vocab.json and merges.txt are read for the tokenizer_class GPT2Tokenizer or "
      "Qwen2Tokenizer, not for '{:.80}': save the tokenizer with transformers, which writes a "
      "tokenizer.json",
      dir.string(), name);
}

absl::Status ReadMerges(const std::filesystem::path& path, ModelTables& tables) {
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  if (!text.ok()) return Invalid("{}, and vocab.json needs it", MessageOf(text.status()));
  std::string_view rest = *text;
  for (int64_t number = 1; !rest.empty(); ++number) {
    std::string line(rest.substr(0, rest.find_first_of("\r\n")));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<size_t>(1, rest.size()));
    absl::StripAsciiWhitespace(&line);  // Tokens spell those bytes with other characters.
    if (!line.empty() && !tables.AddMerge(line)) {
      return Invalid("{}: line {} must be two tokens with a space between", path.string(), number);
    }
  }
  if (tables.merges.size() == 0)
    return Invalid("{}: has no merges; download it again", path.string());
  return absl::OkStatus();
}

absl::StatusOr<ModelTables> ReadVocab(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<ModelTables> tables = TokenizerFile::ParseVocab(text);
  if (!tables.ok()) return WithContext(tables.status(), path.string());
  return tables;
}

}  // namespace

absl::StatusOr<TokenizerFile> ReadVocabFiles(const std::filesystem::path& dir, Json& files) {
  const Setting config = Setting(files)["tokenizer_config"];
  ASSIGN_OR_RETURN(const TokenizerClass type, ReadClass(dir, config));
  ASSIGN_OR_RETURN(const bool add_prefix_space, config["add_prefix_space"].AsBool(false));
  ASSIGN_OR_RETURN(ModelTables tables, ReadVocab(dir / "vocab.json"));
  RETURN_IF_ERROR(ReadMerges(dir / "merges.txt", tables));

  const char* third = type == TokenizerClass::kGpt2 ? "bos_token" : "pad_token";
  for (const char* name : {"unk_token", "eos_token", third}) {
    files["tokenizer_config"].emplace(name, "<|endoftext|>");  // Keeps a value that is there.
  }
  const auto* style = ByteLevelStyle::Find(type == TokenizerClass::kGpt2 ? "gpt-2" : "qwen2");
  return TokenizerFile{.settings = std::make_shared<Json>(style->ToJson(add_prefix_space)),
                       .tables = std::move(tables),
                       .from_vocab_files = true};
}

}  // namespace cistern::tokenizer
