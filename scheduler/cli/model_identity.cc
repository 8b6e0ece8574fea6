#include "scheduler/cli/model_identity.h"

#include <array>
#include <cerrno>
#include <fstream>

#include "common/stable_hash.h"

namespace cistern {
namespace {

// A file that is missing counts as empty.
absl::Status AddFile(const std::filesystem::path& path, StableHash& hash) {
  std::ifstream file(path, std::ios::binary);
  std::array<char, 16 * kKiB> piece{};
  while (file.read(piece.data(), piece.size()).gcount() > 0) {
    hash.Add({piece.data(), static_cast<size_t>(file.gcount())});
  }
  hash.Add("\n");
  return file.bad() ? SystemError(errno, path.string()) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> IdentityOf(const std::filesystem::path& dir,
                                       uint64_t weights_fingerprint, const ServedModel& model,
                                       const ChatTemplateOptions& chat) {
  StableHash hash;
  hash.Add(fmt::format("{:016x}", weights_fingerprint));
  std::error_code error;
  const char* tokenizer =
      exists(dir / "tokenizer.json", error) ? "tokenizer.json" : "tokenizer.model";
  for (const char* name : {tokenizer, "tokenizer_config.json", "generation_config.json",
                           "chat_template.jinja", "chat_template.json"}) {
    RETURN_IF_ERROR(AddFile(dir / name, hash));
  }
  if (chat.override_template) hash.Add(model.chat_template->source());
  if (chat.allow_special_tokens) hash.Add("allow_special_tokens");
  return fmt::format("{:016x}", hash.value());
}

}  // namespace cistern
