#include "common/model/formats/stored_tensor.h"

#include <absl/strings/escaping.h>

namespace cistern {

std::string Printable(const std::string& name) { return absl::CHexEscape(name.substr(0, 200)); }

}  // namespace cistern
