#include "scheduler/engine/workers/child_process.h"

#include <absl/strings/match.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <thread>

namespace cistern {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

constexpr milliseconds kPollPeriod(1);

// A process that is stuck in a GPU's driver outlives SIGKILL.
constexpr std::chrono::seconds kKillTimeout(30);

// A proxy's or a mirror's URL can hold a password.
bool IsSecret(const std::string& variable) {
  constexpr std::array kSecrets = {"CISTERN_API_KEY", "HF_ENDPOINT", "HF_TOKEN",
                                   "HUGGING_FACE_HUB_TOKEN"};
  return std::ranges::count(kSecrets, variable) > 0 || absl::EndsWithIgnoreCase(variable, "_proxy");
}

// Ends with a null, for execve.
std::vector<char*> EnvironmentWithoutSecrets() {
  std::vector<char*> kept;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!IsSecret(std::string(text.substr(0, text.find('='))))) kept.push_back(*entry);
  }
  kept.push_back(nullptr);
  return kept;
}

// Runs between fork and exec, so it may only make system calls.
[[noreturn]] void ExecChild(const char* const* arguments, char* const* environment, pid_t parent,
                            int output, int errors) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  // A signal to the parent's group, such as Ctrl-C, is for the parent to act on.
  setsid();
  std::signal(SIGHUP, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(output, STDOUT_FILENO);
  dup2(errors, STDERR_FILENO);
  execve(arguments[0], const_cast<char* const*>(arguments), environment);
  _exit(127);
}

}  // namespace

std::filesystem::path ProgramBesideThisOne(std::string_view name) {
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / name;
}

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(
    const std::vector<std::string>& arguments, int output, int errors) {
  const std::string& program = arguments.front();
  if (access(program.c_str(), X_OK) != 0) return SystemError(errno, program);
  std::vector<const char*> pointers(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) pointers[i] = arguments[i].c_str();

  // If SIGCHLD was inherited as ignored, no exit status could be read.
  std::signal(SIGCHLD, SIG_DFL);
  const std::vector<char*> environment = EnvironmentWithoutSecrets();
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return SystemError(errno, "cannot start " + program);
  if (pid == 0) ExecChild(pointers.data(), environment.data(), parent, output, errors);
  return std::unique_ptr<ChildProcess>(new ChildProcess(pid));
}

ChildProcess::~ChildProcess() {
  Kill();
  WaitFor(kKillTimeout);
}

void ChildProcess::Kill() {
  if (!wait_status_) kill(pid_, SIGKILL);
}

bool ChildProcess::WaitFor(milliseconds timeout) {
  const steady_clock::time_point deadline = steady_clock::now() + timeout;
  while (!wait_status_) {
    if (int status = 0; waitpid(pid_, &status, WNOHANG) == pid_) {
      wait_status_ = status;
    } else if (steady_clock::now() >= deadline) {
      return false;
    } else {
      std::this_thread::sleep_for(kPollPeriod);
    }
  }
  return true;
}

std::optional<std::string> ChildProcess::Ending() {
  if (!WaitFor(milliseconds(0))) return std::nullopt;
  return exit_status() ? fmt::format("exited with status {}", *exit_status())
                       : fmt::format("was killed by signal {}", WTERMSIG(*wait_status_));
}

std::optional<int> ChildProcess::exit_status() const {
  if (!wait_status_ || !WIFEXITED(*wait_status_)) return std::nullopt;
  return WEXITSTATUS(*wait_status_);
}

}  // namespace cistern
