#pragma once

#include <filesystem>
#include <string>

#include "common/status.h"
#include "scheduler/hub/downloader.h"

namespace cistern {

// Saves the header of the GGUF file `name` at `target`, replacing any earlier copy at once. A
// header does not state its size, so this asks for ranges that double until it has all of it. Only
// a whole file has a hash, so the bytes are not checked.
absl::Status DownloadGgufHeader(Downloader& downloader, const std::string& name,
                                const std::filesystem::path& target);

}  // namespace cistern
