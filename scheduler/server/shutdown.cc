#include "scheduler/server/shutdown.h"

#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <utility>

namespace cistern {
namespace {

using std::chrono::steady_clock;

// A wrapper such as `timeout` signals both its child and its group.
constexpr std::chrono::milliseconds kEchoTime(100);

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  struct sigaction on_hangup{};
  sigaction(SIGHUP, nullptr, &on_hangup);
  if (on_hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);
  return signals;
}

}  // namespace

Shutdown::Shutdown() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  signal_thread_ = std::thread([this] { WatchSignals(); });
}

Shutdown::~Shutdown() {
  pthread_kill(signal_thread_.native_handle(), SIGINT);  // Ends its wait, if nothing has.
  signal_thread_.join();
}

void Shutdown::WatchSignals() {
  const sigset_t signals = StopSignals();
  std::optional<steady_clock::time_point> first;
  while (!urgent_) {
    siginfo_t signal{};
    if (sigwaitinfo(&signals, &signal) < 0) continue;
    if (!first) first = steady_clock::now();
    urgent_ = signal.si_pid == getpid() || steady_clock::now() - *first > kEchoTime;
    Request(absl::OkStatus());
  }
}

void Shutdown::Request(absl::Status reason) {
  const std::scoped_lock lock(mutex_);
  if (!reason_) reason_ = std::move(reason);
  requested_.notify_all();
}

std::optional<absl::Status> Shutdown::WaitFor(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  requested_.wait_for(lock, timeout, [this] { return reason_.has_value(); });
  return reason_;
}

}  // namespace cistern
