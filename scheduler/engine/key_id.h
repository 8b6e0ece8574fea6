#pragma once

#include <cstdint>

namespace cistern {

// Which of the server's keys a request came with. Requests under different keys share no cached
// block, and cannot abort each other.
enum class KeyId : uint32_t { kNone = 0 };  // NOLINT(performance-enum-size): it counts the keys.

}  // namespace cistern
