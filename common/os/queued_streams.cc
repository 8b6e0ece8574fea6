#include "common/os/queued_streams.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <ext/stdio_sync_filebuf.h>
#include <iostream>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "common/check.h"

namespace cistern {
namespace {

constexpr size_t kMaxQueuedWrites = 2048;
constexpr size_t kMaxQueuedBytes = 512 << 10;
constexpr int kFlushMilliseconds = 1000;

// Writes that are queued or under way, over both streams. Global, as a signal handler reads it.
std::atomic<int> num_unwritten = 0;  // NOLINT(*-avoid-non-const-global-variables)

// Gives up on any error: there is nowhere to report it.
void WriteAll(int descriptor, std::string_view text) {
  while (!text.empty()) {
    if (const ssize_t size = write(descriptor, text.data(), text.size()); size >= 0) {
      text.remove_prefix(size);
    } else if (errno == EAGAIN) {  // The parent made the descriptor non-blocking.
      pollfd writable{.fd = descriptor, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

// Never destroyed, since its thread may still be stuck in a write when the process exits.
class WriteQueue {
 public:
  explicit WriteQueue(int descriptor) : descriptor_(descriptor) {
    // The thread inherits a mask that blocks everything. So it takes no signal that is meant for
    // another, and SIGPIPE, SIGXFSZ and SIGTTOU cannot stop the process because of its writes.
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    std::thread([this] { Run(); }).detach();
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  void Add(std::string_view text) {
    const std::scoped_lock lock(mutex_);
    queued_bytes_ += writes_.emplace_back(text.substr(0, kMaxQueuedBytes)).size();
    ++num_unwritten;
    while (writes_.size() > kMaxQueuedWrites || queued_bytes_ > kMaxQueuedBytes) {
      TakeOldest();
      --num_unwritten;
    }
    added_.notify_one();
  }

 private:
  [[noreturn]] void Run() {
    pthread_setname_np(pthread_self(), "stream-writer");
    while (true) {
      std::unique_lock lock(mutex_);
      added_.wait(lock, [this] { return !writes_.empty(); });
      const std::string text = TakeOldest();
      lock.unlock();
      WriteAll(descriptor_, text);
      --num_unwritten;
    }
  }

  std::string TakeOldest() {
    std::string text = std::move(writes_.front());
    writes_.pop_front();
    queued_bytes_ -= text.size();
    return text;
  }

  const int descriptor_;
  std::mutex mutex_;
  std::condition_variable added_;
  std::deque<std::string> writes_;
  size_t queued_bytes_ = 0;
};

// The last lines are the ones that say why the process ended.
void FlushWhenTheProcessEnds() {
  std::atexit(FlushQueuedStreams);
  struct sigaction on_abort{};
  on_abort.sa_flags = SA_RESETHAND;
  on_abort.sa_handler = [](int signal) {
    FlushQueuedStreams();
    std::raise(signal);
  };
  sigaction(SIGABRT, &on_abort, nullptr);
}

FILE* OpenQueuedStream(int descriptor) {
  static std::once_flag once;
  std::call_once(once, FlushWhenTheProcessEnds);
  const auto add = [](void* queue, const char* text, size_t size) {
    static_cast<WriteQueue*>(queue)->Add({text, size});
    return static_cast<ssize_t>(size);
  };
  FILE* const stream = fopencookie(new WriteQueue(descriptor), "w", {.write = add});
  CISTERN_CHECK(stream != nullptr);
  std::setvbuf(stream, nullptr, _IONBF, 0);
  return stream;
}

}  // namespace

// In glibc, stdout and stderr are variables that a program may set.
void QueueStdout() { stdout = OpenQueuedStream(STDOUT_FILENO); }

void QueueStderr() {
  stderr = OpenQueuedStream(STDERR_FILENO);
  std::cerr.rdbuf(new __gnu_cxx::stdio_sync_filebuf<char>(stderr));
}

void FlushQueuedStreams() {
  for (int i = 0; i < kFlushMilliseconds && num_unwritten > 0; ++i) poll(nullptr, 0, 1);
}

}  // namespace cistern
