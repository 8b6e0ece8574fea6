#pragma once

#include <mutex>

namespace cistern::grpc_api {

// A mutex that a busy thread cannot take again ahead of the one that is waiting for it.
class FairMutex {
 public:
  // NOLINTBEGIN(readability-identifier-naming): the standard's locks need these names.
  void lock() {
    const std::scoped_lock next_in_line(line_);
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }
  // NOLINTEND(readability-identifier-naming)

 private:
  std::mutex line_;
  std::mutex mutex_;
};

}  // namespace cistern::grpc_api
