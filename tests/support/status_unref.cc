// Copies of an absl::Status share one object, with a count. This Abseil lowers the count inside its
// library, which is not instrumented, so ThreadSanitizer would see a race whenever two threads each
// drop a copy. A test that links this file lowers it here, where the sanitizer can see the order.

#include <absl/status/status.h>

#include <cstdint>

#if ABSL_LTS_RELEASE_VERSION == 20220623
void absl::Status::UnrefNonInlined(uintptr_t rep) {
  auto* shared = RepToPointer(rep);
  if (--shared->ref == 0) delete shared;
}
#endif
