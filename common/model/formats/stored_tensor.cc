#include "common/model/formats/stored_tensor.h"

#include <absl/strings/escaping.h>

namespace cistern {

absl::Status RefuseLfsPointer(std::string_view file_start) {
  if (!file_start.starts_with("version ")) return absl::OkStatus();
  return Invalid("a Git LFS pointer, not the weights; run `git lfs pull`");
}

std::string Printable(const std::string& name) { return absl::CHexEscape(name.substr(0, 200)); }

}  // namespace cistern
