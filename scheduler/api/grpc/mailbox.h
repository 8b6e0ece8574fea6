#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace cistern::grpc_api {

// Work that other threads have left for the dispatcher. Thread-safe.
class Inbox {
 public:
  using Work = std::function<void()>;

  // `wake` is called, under a lock, when the inbox stops being empty.
  explicit Inbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  void Post(Work work) {
    const std::scoped_lock lock(mutex_);
    if (!wake_) return;
    work_.push_back(std::move(work));
    if (work_.size() == 1) wake_();
  }

  std::vector<Work> Take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(work_, {});
  }

  // Later work is dropped.
  void Close() {
    const std::scoped_lock lock(mutex_);
    wake_ = nullptr;
  }

 private:
  std::mutex mutex_;
  std::function<void()> wake_;
  std::vector<Work> work_;
};

// Lets other threads post work to an object that lives under the server's lock. Any thread may hold
// one, for any length of time, as it does not keep the object alive.
class Mailbox {
 public:
  Mailbox(std::shared_ptr<Inbox> inbox, std::weak_ptr<void> target)
      : inbox_(std::move(inbox)), target_(std::move(target)) {}

  // Runs `work` under that lock, but only if the target still exists. So `work` may point to it.
  template <typename Work>
  void Post(Work work) const {
    inbox_->Post([target = target_, work = std::move(work)] {
      if (!target.expired()) work();
    });
  }

  // Runs `receive(value)` in the same way. The value need not be copyable.
  template <typename T, typename Receive>
  void Deliver(T value, const Receive& receive) const {
    Post([value = std::make_shared<T>(std::move(value)), receive] { receive(std::move(*value)); });
  }

  bool target_is_gone() const { return target_.expired(); }

 private:
  std::shared_ptr<Inbox> inbox_;
  std::weak_ptr<void> target_;
};

}  // namespace cistern::grpc_api
