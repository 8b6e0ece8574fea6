#include "scheduler/server/this_process.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <string_view>
#include <thread>

namespace cistern {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod(100);

// An open /proc/PID/stat stays with its process, even if the id is used again. It reads
// "PID (NAME) STATE ...", where a state of Z is a process that has ended and not been reaped.
bool IsRunning(int stat_file) {
  std::array<char, 128> buffer{};
  const ssize_t size = pread(stat_file, buffer.data(), buffer.size(), 0);
  if (size <= 0) return false;
  const std::string_view line(buffer.data(), size);
  return !line.substr(line.rfind(')') + 1).starts_with(" Z");
}

}  // namespace

void AllowAllOpenFiles() {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

void ExitOnStopSignals() {
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { _exit(0); });
}

absl::Status StopWithProcess(int pid) {
  const int stat_file = open(fmt::format("/proc/{}/stat", pid).c_str(), O_RDONLY | O_CLOEXEC);
  if (stat_file < 0) return SystemError(errno, fmt::format("--stop-with-pid: process {}", pid));
  std::thread([stat_file] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    while (IsRunning(stat_file)) std::this_thread::sleep_for(kWatchPeriod);
    kill(getpid(), SIGTERM);
  }).detach();
  return absl::OkStatus();
}

}  // namespace cistern
