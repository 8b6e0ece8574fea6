#include "common/model/gguf/gguf_path.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "common/model/formats/catalog.h"
#include "common/model/gguf/gguf_header.h"
#include "common/model/input_file.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kGgufExtension = ".gguf";

// Ollama's files have no extension.
bool StartsAsGguf(const fs::path& path) {
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  return file.ok() && file->ReadStart(kGgufMagic.size()).value_or("") == kGgufMagic;
}

// macOS leaves a "._NAME" beside each file that it copies to another system.
bool IsGgufModelName(const std::string& name) {
  const std::string base = absl::AsciiStrToLower(fs::path(name).filename().string());
  return HasGgufExtension(base) && !base.starts_with('.') && !absl::StrContains(base, "mmproj") &&
         !base.starts_with("imatrix") && !base.ends_with(".imatrix.gguf");
}

absl::StatusOr<std::optional<fs::path>> FindGgufInFolder(const fs::path& dir) {
  if (HasCheckpoint(dir)) return std::nullopt;
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(dir, error), end; entry != end; entry.increment(error)) {
    std::error_code ignored;
    if (!entry->is_directory(ignored)) names.push_back(entry->path().filename());
  }
  std::vector<std::string> models = GgufModelsAmong(names);
  if (models.empty()) return std::nullopt;
  if (models.size() == 1) return dir / models.front();
  for (std::string& name : models) name = Printable(name);
  return Invalid("{}: has {} GGUF models, so name one of their files: {}", dir.string(),
                 models.size(), fmt::join(models, ", "));
}

}  // namespace

bool HasGgufExtension(std::string_view name) {
  return absl::AsciiStrToLower(std::string(name)).ends_with(kGgufExtension);
}

std::optional<GgufPartName> GgufPartName::Parse(std::string_view name) {
  constexpr std::string_view kPattern = "-#####-of-#####";
  constexpr size_t kDigits = 5;
  constexpr size_t kTailSize = kPattern.size() + kGgufExtension.size();
  if (name.size() < kTailSize || !HasGgufExtension(name)) return std::nullopt;
  const std::string_view numbers = name.substr(name.size() - kTailSize, kPattern.size());
  if (!std::ranges::equal(numbers, kPattern, [](char letter, char wanted) {
        return wanted == '#' ? absl::ascii_isdigit(letter) : letter == wanted;
      })) {
    return std::nullopt;
  }
  GgufPartName part = {.stem = std::string(name.substr(0, name.size() - kTailSize)),
                       .extension = std::string(name.substr(name.size() - kGgufExtension.size()))};
  std::from_chars(&numbers[1], &numbers[1 + kDigits], part.number);
  std::from_chars(&numbers[numbers.size() - kDigits], &numbers.back() + 1, part.count);
  if (part.number < 1 || part.number > part.count) return std::nullopt;
  return part;
}

std::string GgufPartName::NameOfPart(int other_number) const {
  return fmt::format("{}-{:05}-of-{:05}{}", stem, other_number, count, extension);
}

std::vector<std::string> GgufModelsAmong(std::span<const std::string> names) {
  std::set<std::string> models;
  for (const std::string& name : names) {
    if (!IsGgufModelName(name)) continue;
    const std::optional<GgufPartName> part = GgufPartName::Parse(name);
    models.insert(part ? part->NameOfPart(1) : name);
  }
  return {models.begin(), models.end()};
}

absl::StatusOr<std::optional<fs::path>> FindGguf(const fs::path& model) {
  std::error_code error;
  if (fs::is_directory(model, error)) return FindGgufInFolder(model);
  const std::string name = model.filename();
  if (!HasGgufExtension(name) && !StartsAsGguf(model)) return std::nullopt;
  if (const std::optional<GgufPartName> part = GgufPartName::Parse(name);
      part && part->number > 1) {
    return Invalid("{}: is part {} of {} of a split model; name the first, {}", model.string(),
                   part->number, part->count, part->NameOfPart(1));
  }
  return model;
}

fs::path FollowLinksToGgufPart(const fs::path& path) {
  constexpr int kMaxLinks = 40;
  fs::path reached = path;
  for (int i = 0; i < kMaxLinks && !GgufPartName::Parse(reached.filename().string()); ++i) {
    std::error_code error;
    const fs::path target = fs::read_symlink(reached, error);
    if (error) break;
    reached = reached.parent_path() / target;
  }
  return reached;
}

absl::StatusOr<fs::path> RealModelPath(const fs::path& model) {
  const fs::path part = FollowLinksToGgufPart(model);
  std::error_code error;
  fs::path real = GgufPartName::Parse(part.filename().string())
                      ? fs::canonical(part.parent_path() / ".", error) / part.filename()
                      : fs::canonical(model, error);
  if (error) return SystemError(error.value(), model.string());
  return real;
}

}  // namespace cistern
