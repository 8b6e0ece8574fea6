// The command line of `cistern`. The flags are declared in flags/, in headers that only this file
// includes because CLI11 is slow to compile, and each subcommand runs elsewhere.
#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/os/allocator.h"
#include "scheduler/api/grpc/grpc_server.h"
#include "scheduler/cli/flags/batch_flags.h"
#include "scheduler/cli/flags/bench_flags.h"
#include "scheduler/cli/flags/client_flags.h"
#include "scheduler/cli/flags/serve_flags.h"
#include "scheduler/cli/flags/unknown_flags.h"

namespace cistern {
namespace {

constexpr int kExitFailed = 1;
constexpr int kExitUsage = 2;
constexpr int kExitFailedRows = 3;

int ExitStatusOf(const absl::Status& status) {
  if (status.ok()) return 0;
  std::fprintf(stderr, "cistern: %s\n", std::string(MessageOf(status)).c_str());
  return kExitFailed;
}

int ExitStatusOf(const absl::StatusOr<int64_t>& num_failed_rows) {
  return num_failed_rows.value_or(0) > 0 ? kExitFailedRows : ExitStatusOf(num_failed_rows.status());
}

// Collects the subcommands, and runs the one that was chosen.
class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "cistern " CISTERN_VERSION);
    app_.require_subcommand(0, 1);
  }

  template <typename Flags, typename Result>
  void Add(const char* name, const char* help, void (*declare)(CLI::App&, Flags&),
           Result (*run)(const Flags&)) {
    const auto flags = std::make_shared<Flags>();
    CLI::App& command = *app_.add_subcommand(name, help);
    declare(command, *flags);
    command.callback([=, this] { chosen_ = [=] { return ExitStatusOf(run(*flags)); }; });
  }

  int Run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() != 0 && ReportUnknownFlags()) return kExitUsage;
      return app_.exit(error) == 0 ? 0 : kExitUsage;
    }
    if (!chosen_) {
      std::fputs(app_.help().c_str(), stderr);
      return kExitUsage;
    }
    return chosen_();
  }

 private:
  // An unknown flag is the likely cause of any other error, as its value is taken for an argument.
  bool ReportUnknownFlags() const {
    const std::vector<CLI::App*> commands = app_.get_subcommands();
    const CLI::App& command = commands.empty() ? app_ : *commands.front();
    const std::string lines = ExplainUnknownFlags(
        app_.remaining(/*recurse=*/true),
        [&](const std::string& flag) { return command.get_option_no_throw(flag) != nullptr; });
    if (lines.empty()) return false;
    std::fprintf(stderr, "%sRun with --help for more information.\n", lines.c_str());
    return true;
  }

  CLI::App app_{"An LLM inference server that never runs out of memory after start-up.", "cistern"};
  std::function<int()> chosen_;
};

// If one were closed, the next file opened would take its number, and be written to as a stream.
void OpenStandardStreams() {
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    // Read-only, so that a write still fails.
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

int Main(int argc, char** argv) {
  OpenStandardStreams();
  ConfigureAllocator();
  LimitGrpcReads();
  CommandLine line;
  line.Add("serve", "Serve a model over gRPC and HTTP", AddServeFlags, RunServe);
  line.Add("batch", "Run a file of requests, or resume one", AddBatchFlags, RunBatch);
  line.Add("plan", "Print the memory plan, without reading any weights", AddPlanFlags, RunPlan);
  line.Add("generate", "Stream one answer from a running server", AddGenerateFlags, RunGenerate);
  line.Add("chat", "Talk to a running server", AddChatFlags, RunChat);
  line.Add("status", "Show a running server's state", AddStatusFlags, RunStatus);
  line.Add("flush", "Empty its prefix cache", AddClientFlags, RunFlush);
  line.Add("sleep", "Free its KV pool and keep the weights", AddClientFlags, RunSleep);
  line.Add("wake", "Take the pool back and serve again", AddClientFlags, RunWake);
  line.Add("bench", "Load any OpenAI-compatible server, and time it", AddBenchFlags, RunBench);
  return line.Run(argc, argv);
}

}  // namespace
}  // namespace cistern

int main(int argc, char** argv) { return cistern::Main(argc, argv); }
