#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <pthread.h>

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace cistern {

// Runs the completions of gRPC calls on one thread of its own, because the threads behind gRPC
// 1.51's callback API sleep for 100 ms after each idle second. Thread-safe.
class CallQueue {
 public:
  using Completion = std::function<void(bool ok)>;
  using Context = std::list<grpc::ClientContext>::iterator;

  CallQueue() : thread_([this] { Drive(); }) {
    pthread_setname_np(thread_.native_handle(), "worker-replies");
  }
  CallQueue(const CallQueue&) = delete;
  CallQueue& operator=(const CallQueue&) = delete;
  ~CallQueue() { Close(); }

  grpc::CompletionQueue* get() { return &queue_; }

  // What to pass to an operation so that `completion` follows it.
  void* Tag(Completion completion) {
    const std::scoped_lock lock(mutex_);
    ++num_pending_;
    return std::make_unique<Completion>(std::move(completion)).release();
  }

  Context AddContext() {
    const std::scoped_lock lock(mutex_);
    return contexts_.emplace(contexts_.end());
  }
  void RemoveContext(Context context) {
    const std::scoped_lock lock(mutex_);
    contexts_.erase(context);
  }

  // Cancels every call, and returns once every completion has run. No new call may follow.
  void Close() {
    if (!thread_.joinable()) return;
    {
      std::unique_lock lock(mutex_);
      for (grpc::ClientContext& context : contexts_) context.TryCancel();
      settled_.wait(lock, [this] { return num_pending_ == 0; });
    }
    queue_.Shutdown();
    thread_.join();
  }

 private:
  void Drive() {
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok)) {
      (*std::unique_ptr<Completion>(static_cast<Completion*>(tag)))(ok);
      const std::scoped_lock lock(mutex_);
      if (--num_pending_ == 0) settled_.notify_all();
    }
  }

  grpc::CompletionQueue queue_;
  std::mutex mutex_;
  std::condition_variable settled_;
  int num_pending_ = 0;  // Tags that are in the queue or running.
  std::list<grpc::ClientContext> contexts_;
  std::thread thread_;
};

}  // namespace cistern
