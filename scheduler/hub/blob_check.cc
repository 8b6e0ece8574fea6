#include "scheduler/hub/blob_check.h"

#include <absl/strings/escaping.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>
#include <nlohmann/json.hpp>

#include "common/model/formats/safetensors.h"
#include "common/model/formats/torch_file.h"
#include "common/model/gguf/gguf_file.h"
#include "common/model/gguf/gguf_path.h"
#include "common/os/descriptor.h"
#include "common/os/file.h"
#include "common/units.h"
#include "scheduler/hub/names.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

// The hash of `prefix` followed by the file.
absl::StatusOr<std::string> Digest(const EVP_MD* kind, std::string_view prefix,
                                   const fs::path& path) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (state == nullptr || EVP_DigestInit_ex(state.get(), kind, nullptr) != 1) {
    return absl::InternalError("OpenSSL cannot compute the file's hash");
  }
  const auto add = [&](std::string_view bytes) {
    EVP_DigestUpdate(state.get(), bytes.data(), bytes.size());
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(add(prefix));
  RETURN_IF_ERROR(ReadInPieces(path, add));

  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned int digest_bytes = 0;
  EVP_DigestFinal_ex(state.get(), digest.data(), &digest_bytes);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest_bytes});
}

bool AreWellFormedWeights(const fs::path& blob, const std::string& name) {
  if (name.ends_with(".bin")) return ReadTorchFile(blob).ok();
  if (HasGgufExtension(name)) return GgufFile::Open(blob).ok();
  return name.ends_with(".safetensors") && ReadSafetensorsHeader(blob).ok();
}

bool AreWellFormedSettings(const fs::path& blob, const std::string& name) {
  if (!name.ends_with(".json") && !name.ends_with(".jinja")) return false;
  const std::string text = ReadTextFile(blob).value_or("");
  if (name.ends_with(".json")) return nlohmann::json::accept(text);
  // Any text may be a template, so the only damage to detect is a text that repeats itself. Several
  // processes that appended to one download have left such files.
  return !text.empty() && (text + text).find(text, 1) == text.size();
}

}  // namespace

absl::Status ReadInPieces(const fs::path& path,
                          const std::function<absl::Status(std::string_view)>& sink) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return SystemError(errno, path.string());
  std::array<char, 64 * kKiB> buffer;
  while (true) {
    const ssize_t size = read(file.get(), buffer.data(), buffer.size());
    if (size == 0) return absl::OkStatus();
    if (size < 0 && errno == EINTR) continue;
    if (size < 0) return SystemError(errno, path.string());
    RETURN_IF_ERROR(sink({buffer.data(), static_cast<size_t>(size)}));
  }
}

absl::StatusOr<bool> HasHash(const fs::path& path, const std::string& hash) {
  const bool is_sha1 = IsSha1(hash);
  if (is_sha1) {
    std::error_code ignored;  // Reading the file gives the same error.
    const std::string git_header = fmt::format("blob {}", fs::file_size(path, ignored)) + '\0';
    ASSIGN_OR_RETURN(const std::string as_in_git, Digest(EVP_sha1(), git_header, path));
    if (as_in_git == hash) return true;
  }
  // A mirror's SHA-1 may be of the bytes alone.
  ASSIGN_OR_RETURN(const std::string plain, Digest(is_sha1 ? EVP_sha1() : EVP_sha256(), "", path));
  return plain == hash;
}

BlobCondition ConditionOf(const fs::path& blob, const std::string& name) {
  const std::string hash = blob.filename();
  // The loader reports a file that cannot be read.
  if (!IsHash(hash) || AreWellFormedWeights(blob, name) || HasHash(blob, hash).value_or(true)) {
    return BlobCondition::kIntact;
  }
  return AreWellFormedSettings(blob, name) ? BlobCondition::kEdited : BlobCondition::kDamaged;
}

}  // namespace cistern
