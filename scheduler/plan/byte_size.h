#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/status.h"

namespace cistern {

// Reads "1GiB", "1Gi", "1.5GB", "512M" or "4096", in any case. As in Kubernetes, a unit with an
// "i" is a power of 1,024 and one without is a power of 1,000.
absl::StatusOr<int64_t> ParseByteSize(std::string_view text);

// "12.5 MiB", for people.
std::string FormatMiB(int64_t bytes);

}  // namespace cistern
