#include "common/model/formats/other_layouts.h"

#include <algorithm>
#include <vector>

#include "common/model/formats/file_formats.h"

namespace cistern {

namespace fs = std::filesystem;

absl::Status RefuseOtherLayouts(std::string_view what, std::span<const std::string> names) {
  const auto has = [names](std::string_view name) { return std::ranges::count(names, name) > 0; };
  const bool has_checkpoint = std::ranges::any_of(kFileFormats, [&](const auto* format) {
    return has(format->single_file) || has(format->index);
  });
  if (has("adapter_config.json")) {
    return Invalid(
        "{}: adapter_config.json describes a LoRA or other PEFT adapter, and adapters are not "
        "supported. Merge it into its base model with PEFT's merge_and_unload(), and save that to "
        "a new folder{}",
        what,
        has_checkpoint
            ? ". To run the weights beside it as they are, use a folder without adapter_config.json"
            : "");
  }
  return absl::OkStatus();
}

absl::Status RefuseOtherLayouts(const fs::path& path) {
  std::error_code error;
  if (fs::is_regular_file(path, error)) {
    return Invalid(
        "{}: is a file, not a folder, and is not a GGUF file. Name the folder that has the model's "
        "config.json",
        path.string());
  }
  std::vector<std::string> names;
  for (fs::directory_iterator entry(path, error), end; entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  return RefuseOtherLayouts(path.string(), names);
}

}  // namespace cistern
