#include "grammar/compile/compile_lane.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "common/field_error.h"
#include "grammar/compile/packed_grammar.h"

namespace cistern {
namespace {

// Runs this program again. Unlike a fork, it shares none of our pages, and so cannot double them.
absl::StatusOr<pid_t> SpawnCompiler(const Descriptor& output) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  const std::array<const char*, 3> arguments = {"cistern-grammar", compiler::kFlag, nullptr};
  pid_t pid = 0;
  const int error = posix_spawn(&pid, "/proc/self/exe", &actions, nullptr,
                                const_cast<char* const*>(arguments.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return SystemError(error, "cannot start a grammar's compiler");
  return pid;
}

}  // namespace

void CompileLane::Cancel(const Digest& digest) {
  std::erase_if(waiting_, [&](const Entry& entry) { return entry.digest == digest; });
  if (run_ && run_->digest == digest) {
    run_->digest.reset();
    kill(run_->pid, SIGKILL);
  }
}

bool CompileLane::Wants(const Digest& digest) const {
  return run_ && run_->digest == digest && !run_->supplied;
}

void CompileLane::Supply(Grammar grammar) {
  run_->channel.Send(
      compiler::Order{options_.limits, options_.fallback == nullptr, std::move(grammar)});
  run_->supplied = true;
}

void CompileLane::Advance() {
  if (run_) {
    run_->channel.Flush();
    // Whatever a dead compiler said can be read by now.
    int status = 0;
    const bool dead = waitpid(run_->pid, &status, WNOHANG) == run_->pid;
    ReadReports();
    if (!dead) {
      if (!run_->digest) kill(run_->pid, SIGKILL);  // It has nothing more to say.
      return;
    }
    FallBackOrFail(ErrorForDeath(status));
    run_.reset();
  }
  while (!run_ && !waiting_.empty()) {
    const auto next = listener_.has_room() ? waiting_.begin()
                                           : std::ranges::find(waiting_, false, &Entry::needs_room);
    if (next == waiting_.end()) return;
    const Entry entry = *next;
    waiting_.erase(next);
    if (const absl::Status status = Start(entry); !status.ok()) {
      listener_.on_compiled(entry.digest, absl::ResourceExhaustedError(status.message()));
    }
  }
}

pollfd CompileLane::interest() const {
  return run_ && !run_->channel.ended() ? run_->channel.interest() : pollfd{.fd = -1};
}

absl::Status CompileLane::Start(const Entry& entry) {
  ASSIGN_OR_RETURN(auto sockets, MakeSocketPair());
  ASSIGN_OR_RETURN(const pid_t pid, SpawnCompiler(sockets.second));
  run_ = {pid,
          Channel(std::move(sockets.first),
                  grammar_protocol::kMaxReplyBytes + options_.limits.packed_bytes),
          entry.digest, entry.needs_room};
  listener_.on_source_wanted(entry.digest);
  return absl::OkStatus();
}

void CompileLane::ReadReports() {
  while (auto report = run_->channel.Receive<compiler::Report>()) {
    if (auto* working = std::get_if<compiler::Working>(&*report)) {
      run_->field = std::move(working->field);
    } else if (auto* compiled = std::get_if<compiler::Compiled>(&*report)) {
      HasRoomFor(compiled->packed_grammar)
          ? Finish(std::move(compiled->packed_grammar))
          : FallBackOrFail(absl::ResourceExhaustedError("no room"));
    } else if (auto& error = std::get<grammar_protocol::Outcome>(*report); error.field.empty()) {
      FallBackOrFail(error.ToStatus());
    } else {
      Finish(error.ToStatus());
    }
  }
}

bool CompileLane::HasRoomFor(const std::string& packed_grammar) const {
  return options_.fallback == nullptr || !run_->needs_room || !IsLargeGrammar(packed_grammar) ||
         options_.fallback->listener_.has_room();
}

void CompileLane::Finish(const absl::StatusOr<std::string>& result) {
  if (const std::optional<Digest> digest = std::exchange(run_->digest, std::nullopt)) {
    listener_.on_compiled(*digest, result);
  }
}

void CompileLane::FallBackOrFail(const absl::Status& error) {
  if (run_->digest && options_.fallback != nullptr) {
    options_.fallback->Add({*std::exchange(run_->digest, std::nullopt), run_->needs_room});
  } else {
    Finish(error);
  }
}

absl::Status CompileLane::ErrorForDeath(int wait_status) const {
  if (WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == compiler::kOutOfMemoryStatus) {
    return FieldError(run_->field, "is too large to compile within the server's --grammar-memory");
  }
  switch (WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0) {
    case SIGPROF:
      return InvalidField(run_->field, "is too costly: compiling it takes over {} ms of CPU time",
                          options_.limits.cpu_milliseconds);
    case SIGSEGV:
    case SIGBUS:
    case SIGABRT:
    case SIGFPE:
    case SIGILL:
    case SIGTRAP:
      return FieldError(run_->field, "crashed its compiler; it may be nested too deeply");
    default:  // Not the grammar's doing.
      return absl::ResourceExhaustedError("the grammar's compiler was killed; try again");
  }
}

}  // namespace cistern
