#include "scheduler/server/model_hash.h"

#include <absl/functional/function_ref.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <vector>

#include "common/json_file.h"
#include "common/model/gguf/gguf_parts.h"
#include "common/model/gguf/gguf_path.h"
#include "common/model/gguf/gguf_spec.h"
#include "common/model/quantized/quant_policy.h"
#include "common/model/weight_digest.h"
#include "common/stable_hash.h"
#include "scheduler/text/reply/reply_format.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

// A file that is missing counts as empty.
absl::Status AddFile(const fs::path& path, absl::FunctionRef<void(std::string_view)> add) {
  std::ifstream file(path, std::ios::binary);
  std::array<char, 16 * kKiB> piece{};
  while (file.read(piece.data(), piece.size()).gcount() > 0) {
    add({piece.data(), static_cast<size_t>(file.gcount())});
  }
  add("\n");
  return file.bad() ? SystemError(errno, path.string()) : absl::OkStatus();
}

// Returns a JSON file's settings, without its formatting or the fields that only record where and
// by what it was saved.
absl::StatusOr<std::string> ReadPlainSettings(const fs::path& path) {
  absl::StatusOr<nlohmann::json> settings = ReadJsonObject(path);
  if (absl::IsNotFound(settings.status())) return "{}";
  RETURN_IF_ERROR(settings.status());
  for (const char* note : {"_name_or_path", "_from_model_config", "transformers_version"}) {
    settings->erase(note);
  }
  return settings->dump();
}

// The files that the tokenizer is read from.
std::vector<const char*> VocabularyFilesIn(const fs::path& dir) {
  std::error_code error;
  for (const char* name : {"tokenizer.json", "tokenizer.model"}) {
    if (exists(dir / name, error)) return {name};
  }
  return {"vocab.json", "merges.txt"};
}

// Whether a key only describes the file: its origin, its licence, or how it was quantised or split.
bool IsGgufNote(std::string_view key) {
  if (key == "general.architecture" || key.starts_with("general.sampling.")) return false;
  return key.starts_with("general.") || key.starts_with("quantize.") || key.starts_with("split.");
}

absl::Status AddPartOf(const GgufFile& file, int64_t offset_bytes, int64_t size_bytes,
                       absl::FunctionRef<void(std::string_view)> add) {
  std::array<char, 16 * kKiB> piece{};
  for (int64_t done = 0; done < size_bytes; done += std::ssize(piece)) {
    const auto part = std::span(piece).first(std::min(std::ssize(piece), size_bytes - done));
    RETURN_IF_ERROR(file.input().Read(offset_bytes + done, std::as_writable_bytes(part)));
    add({part.data(), part.size()});
  }
  return absl::OkStatus();
}

// Adds each key that is not a note, in the order of their names, with its value as the file stores
// it. RoPE's factors follow: they are tensors, but not weights.
absl::Status AddGgufSettings(const fs::path& path, absl::FunctionRef<void(std::string_view)> add) {
  ASSIGN_OR_RETURN(const GgufParts parts, GgufParts::Open(path, GgufExtent::kWhole));
  for (const auto& [key, value] : parts.first().header().values) {
    if (IsGgufNote(key)) continue;
    add(fmt::format("{} {} {}", key, static_cast<int>(value.type), value.size_bytes));
    RETURN_IF_ERROR(AddPartOf(parts.first(), value.offset_bytes, value.size_bytes, add));
  }
  for (const char* name : kGgufRopeTensors) {
    if (!parts.tensors.contains(name)) continue;
    const auto& [file, tensor] = parts.tensors.at(name);
    add(name);
    RETURN_IF_ERROR(AddPartOf(parts.files[file], tensor.offset_bytes, tensor.size_bytes, add));
  }
  return absl::OkStatus();
}

absl::Status AddFolderSettings(const fs::path& dir, absl::FunctionRef<void(std::string_view)> add) {
  for (const char* name : {"config.json", "generation_config.json"}) {
    ASSIGN_OR_RETURN(const std::string settings, ReadPlainSettings(dir / name));
    add(settings);
  }
  for (const char* name : VocabularyFilesIn(dir)) RETURN_IF_ERROR(AddFile(dir / name, add));
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "chat_template.jinja"}) {
    RETURN_IF_ERROR(AddFile(dir / name, add));
  }
  return absl::OkStatus();
}

// A parser that is named, and is the one that would be found anyway, changes no answer.
void AddParsers(const ServedModel& model, const ChatTemplateOptions& chat,
                absl::FunctionRef<void(std::string_view)> add) {
  if (model.reply_format == nullptr) return;
  if (chat.tool_call_parser == "auto" && chat.reasoning_parser == "auto") return;
  const ReplyFormat& used = *model.reply_format;
  const auto found = ReplyFormat::Find(*model.chat_template, *model.tokenizer, {}).value();
  if (used.calls() != found->calls() || used.tool_prompt() != found->tool_prompt()) {
    add("tool_call_parser " + chat.tool_call_parser);
  }
  if (used.reasoning() != found->reasoning()) add("reasoning_parser " + chat.reasoning_parser);
}

void AddChatOptions(const ServedModel& model, const ChatTemplateOptions& chat,
                    absl::FunctionRef<void(std::string_view)> add) {
  if (chat.override_template) add(model.chat_template->source());
  if (chat.allow_special_tokens) add("allow_special_tokens");
  AddParsers(model, chat, add);
}

// These change answers by far more than rounding to another --dtype does. The defaults add nothing.
void AddQuantization(const Capacity& capacity, absl::FunctionRef<void(std::string_view)> add) {
  if (capacity.quantization != Quantization::kNone) {
    add(fmt::format("quantization {}", NameOf(capacity.quantization)));
  }
  if (capacity.kv_format == KvFormat::kInt8) add("kv_cache_dtype int8");
  if (capacity.kv_format == KvFormat::kFp8) add("kv_cache_dtype fp8");
}

}  // namespace

absl::StatusOr<uint64_t> HashSettings(const fs::path& dir, const ServedModel& model,
                                      const ChatTemplateOptions& chat, const Capacity& capacity) {
  uint64_t hash = 0;
  const auto add = [&hash](std::string_view bytes) { hash = HashBytes(bytes, hash); };
  ASSIGN_OR_RETURN(const std::optional<fs::path> gguf, FindGguf(dir));
  RETURN_IF_ERROR(gguf ? AddGgufSettings(*gguf, add) : AddFolderSettings(dir, add));
  AddChatOptions(model, chat, add);
  AddQuantization(capacity, add);
  return hash;
}

std::string FullIdentityOf(uint64_t settings_hash, uint64_t weights_digest) {
  return fmt::format("{:016x}", HashBytes(fmt::format("{:016x}", weights_digest), settings_hash));
}

absl::StatusOr<std::string> IdentityOf(const fs::path& dir, uint64_t weights_fingerprint,
                                       const ServedModel& model, const ChatTemplateOptions& chat,
                                       const Capacity& capacity) {
  StableHash hash;
  const auto add = [&hash](std::string_view bytes) { hash.Add(bytes); };
  add(fmt::format("{:016x}", weights_fingerprint));
  ASSIGN_OR_RETURN(const std::optional<fs::path> gguf, FindGguf(dir));
  if (gguf) {
    RETURN_IF_ERROR(AddGgufSettings(*gguf, add));
  } else {
    for (const char* name :
         {VocabularyFilesIn(dir).front(), "tokenizer_config.json", "generation_config.json",
          "chat_template.jinja", "chat_template.json"}) {
      RETURN_IF_ERROR(AddFile(dir / name, add));
    }
  }
  AddChatOptions(model, chat, add);
  AddQuantization(capacity, add);
  return fmt::format("{:016x}", hash.value());
}

}  // namespace cistern
