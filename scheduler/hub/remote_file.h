#pragma once

#include <absl/strings/str_replace.h>

#include <cstdint>
#include <optional>
#include <string>

namespace cistern {

// What the hub says of one file. Every field is safe in a path. Some mirrors give no hash and some
// proxies no size, but a file that exists has at least one of them.
struct RemoteFile {
  std::string name;
  std::string commit;  // For a missing file, set only if the hub confirms that the commit lacks it.
  bool exists = false;
  std::string hash;  // SHA-256 for a file in LFS, git's SHA-1 of the blob for any other.
  std::optional<int64_t> size_bytes;

  std::string BlobName() const {
    return hash.empty() ? commit + "-" + absl::StrReplaceAll(name, {{"/", "--"}}) : hash;
  }

  // Only a hash can show that pieces from different attempts belong together.
  bool CanResume() const { return !hash.empty() && size_bytes; }
};

}  // namespace cistern
