#pragma once

#include <cstdint>

namespace cistern {

// The most that an API holds to write one reply, beyond what every connection is allowed.
struct ReplySize {
  int64_t fixed_bytes = 0;
  int64_t bytes_per_token = 0;  // For each token that a choice has generated so far.
};

}  // namespace cistern
