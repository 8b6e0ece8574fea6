// A library for LD_PRELOAD that makes the file named by FAULTY_FILE misbehave, as FAULT says:
//
//   no_locks       flock succeeds and does nothing, as on some NFS and Lustre mounts
//   stop_at_lock   the process suspends itself just before its first flock
//   sync           fdatasync fails
//   close          close fails, as it does on NFS when the quota is full
//   cut_at_write   the file is emptied just before a write, if it has anything in it
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

namespace {

bool HasFault(int descriptor, const char* fault) {
  const char* chosen = std::getenv("FAULT");
  const char* path = std::getenv("FAULTY_FILE");
  if (chosen == nullptr || path == nullptr || std::strcmp(chosen, fault) != 0) return false;
  struct stat faulty{};
  struct stat used{};
  return stat(path, &faulty) == 0 && fstat(descriptor, &used) == 0 &&
         faulty.st_dev == used.st_dev && faulty.st_ino == used.st_ino;
}

int FailWith(int error_number) {
  errno = error_number;
  return -1;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

int flock(int descriptor, int operation) noexcept {
  if (HasFault(descriptor, "no_locks")) return 0;
  static bool has_stopped = false;
  if (!has_stopped && HasFault(descriptor, "stop_at_lock")) has_stopped = raise(SIGSTOP) == 0;
  return static_cast<int>(syscall(SYS_flock, descriptor, operation));
}

int fdatasync(int descriptor) {
  if (HasFault(descriptor, "sync")) return FailWith(EIO);
  return static_cast<int>(syscall(SYS_fdatasync, descriptor));
}

int close(int descriptor) {
  const bool fails = HasFault(descriptor, "close");
  const auto result = static_cast<int>(syscall(SYS_close, descriptor));
  return fails ? FailWith(EDQUOT) : result;
}

ssize_t write(int descriptor, const void* bytes, size_t size) {
  if (HasFault(descriptor, "cut_at_write") && ftruncate(descriptor, 0) != 0) return -1;
  return syscall(SYS_write, descriptor, bytes, size);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
