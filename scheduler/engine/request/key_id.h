#pragma once

#include <cstdint>

namespace cistern {

// Which of the server's keys a request came with or, without a key, which client certificate.
// Requests under different ids share no cached block, and cannot abort each other.
enum class KeyId : uint64_t { kNone = 0 };  // NOLINT(performance-enum-size): it has many values.

}  // namespace cistern
