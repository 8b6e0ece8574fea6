#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/status.h"

namespace cistern {

// A hash of everything that decides a model's answers, every byte of its weights included. The
// workers hash the weights as they load them, so the identity is unknown until the first load has
// finished. After that it never changes. Thread-safe.
class ModelIdentity {
 public:
  void Set(std::string identity) {
    const std::scoped_lock lock(mutex_);
    identity_ = std::move(identity);
  }

  std::optional<std::string> Get() const {
    const std::scoped_lock lock(mutex_);
    return identity_;
  }

  // OK if `wanted` is empty or is this identity.
  absl::Status Check(std::string_view wanted) const {
    if (wanted.empty()) return absl::OkStatus();
    const std::optional<std::string> identity = Get();
    if (!identity) return absl::UnavailableError("the server is starting");
    if (*identity == wanted) return absl::OkStatus();
    return absl::FailedPreconditionError("model_identity: the server now has another model");
  }

 private:
  mutable std::mutex mutex_;
  std::optional<std::string> identity_;
};

}  // namespace cistern
