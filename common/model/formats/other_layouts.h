// Recognises ways of storing a model that Cistern does not load, so as to say what to do instead.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "common/status.h"

namespace cistern {

// Fails if the files of a folder or hub repository include an adapter. The
// message starts with `what`.
absl::Status RefuseOtherLayouts(std::string_view what, std::span<const std::string> names);

// The same for a path that is not a GGUF model. Also fails for a file. A missing path passes.
absl::Status RefuseOtherLayouts(const std::filesystem::path& path);

}  // namespace cistern
