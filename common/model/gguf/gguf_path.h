// Decides whether a model's path means a GGUF model, and which files that has.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace cistern {

inline constexpr int kMaxGgufParts = 256;

// Case is ignored.
bool HasGgufExtension(std::string_view name);

// The name of a file of a split model: STEM-00001-of-00003.gguf.
struct GgufPartName {
  static std::optional<GgufPartName> Parse(std::string_view name);

  std::string NameOfPart(int other_number) const;

  std::string stem;
  int number = 0;  // From one.
  int count = 0;
  std::string extension;
};

// One name for each GGUF model among the files of a folder or repository, sorted: that of its first
// part, which may itself be missing. Image projectors and importance matrices are not models.
std::vector<std::string> GgufModelsAmong(std::span<const std::string> names);

// The file that has the model's metadata, or nothing if the path does not mean a GGUF model. It
// does if it is a file that is named or starts as a GGUF file, or a folder that has a GGUF model
// and no other checkpoint. Fails for a later part of a split model, and for a folder with several
// models.
absl::StatusOr<std::optional<std::filesystem::path>> FindGguf(const std::filesystem::path& model);

// Follows links until one has the name of a part, as the other parts are found by that name. In a
// Hugging Face cache, the link after it leads to a file that is named by its hash.
std::filesystem::path FollowLinksToGgufPart(const std::filesystem::path& path);

// A model's absolute path, through no link but one that has the name of a part.
absl::StatusOr<std::filesystem::path> RealModelPath(const std::filesystem::path& model);

}  // namespace cistern
