// For the libraries that the worker can do without, and so does not link.
#pragma once

#include <dlfcn.h>

#include "common/status.h"

namespace cistern::cuda {

// It is never closed, as its threads may outlive whatever used it.
class SharedLibrary {
 public:
  static absl::StatusOr<SharedLibrary> Open(const char* file_name) {
    void* handle = dlopen(file_name, RTLD_NOW);
    if (handle == nullptr) return absl::FailedPreconditionError(dlerror());
    return SharedLibrary(handle);
  }

  template <typename Function>
  absl::Status Find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    return function != nullptr ? absl::OkStatus() : absl::FailedPreconditionError(dlerror());
  }

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}

  void* handle_;
};

}  // namespace cistern::cuda
