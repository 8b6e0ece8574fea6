#pragma once

#include <cstdint>

namespace cistern {

// While one of these lives, a crash is this request's doing, and the process says so as it dies. So
// is a stall: the kernel ends the process if it uses a second of CPU time meanwhile.
class Suspect {
 public:
  // Call it once, before the first is made.
  static void HandleFatalSignals();

  explicit Suspect(uint64_t request);
  Suspect(const Suspect&) = delete;
  Suspect& operator=(const Suspect&) = delete;
  ~Suspect();
};

}  // namespace cistern
