#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/status.h"

namespace cistern {

// Where one of Cistern's other programs is, if it is installed.
std::filesystem::path ProgramBesideThisOne(std::string_view name);

// A program that this process runs. It is killed when this is destroyed, or by the kernel when the
// thread that started it ends in any way. Not thread-safe.
class ChildProcess {
 public:
  // The first argument is the program's path. The descriptors become its stdout and stderr. It gets
  // this process's environment without the credentials.
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(
      const std::vector<std::string>& arguments, int output = STDOUT_FILENO,
      int errors = STDERR_FILENO);

  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  void Kill();

  // Returns whether it has ended, as soon as it has or after the timeout.
  bool WaitFor(std::chrono::milliseconds timeout);

  // If the process has ended, a phrase that says how.
  std::optional<std::string> Ending();

  // Its exit status, once it is known to have ended with one.
  std::optional<int> exit_status() const;

 private:
  explicit ChildProcess(pid_t pid) : pid_(pid) {}

  pid_t pid_;
  std::optional<int> wait_status_;
};

}  // namespace cistern
