#include "worker/service/worker_main.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <utility>

#include "common/os/allocator.h"
#include "common/os/queued_streams.h"
#include "common/rpc/worker_address.h"
#include "worker/runtime/worker.h"
#include "worker/service/ping.h"
#include "worker/service/worker_server.h"

namespace cistern {
namespace {

constexpr int kExitUsage = 2;
constexpr int kDeviceLostSignal = SIGUSR1;

// How long to wait before exiting, so that the reply which says why the device was lost gets out.
// A scheduler kills its own worker once it has read that reply, so there a long wait costs nothing.
constexpr std::chrono::milliseconds kLastReplyTime(200);
constexpr std::chrono::milliseconds kLocalLastReplyTime(5000);

// Returns only if it cannot start.
absl::Status Serve(const WorkerFlags& flags, const WorkerProgram& program) {
  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  for (const int signal : {SIGTERM, SIGINT, kDeviceLostSignal}) sigaddset(&stop_signals, signal);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGHUP, SIG_IGN);
  QueueStdout();
  QueueStderr();

  WorkerServer::Options options{.address = flags.listen,
                                .model_dir = flags.model_dir,
                                .collective_host = flags.collective_host,
                                .scheduler_timeout = flags.scheduler_timeout,
                                .on_device_lost = [] { kill(getpid(), kDeviceLostSignal); }};
  ASSIGN_OR_RETURN(options.credentials, ReadCredentials(flags.credential_files));
  ASSIGN_OR_RETURN(Device device, program.make_device(flags));
  Worker worker(std::move(device));
  ASSIGN_OR_RETURN(const auto server, WorkerServer::Start(std::move(options), worker));
  const bool on_tcp = !IsUnixAddress(flags.listen);
  if (on_tcp) {
    fmt::print("Listening on {}:{}\n", flags.listen.substr(0, flags.listen.rfind(':')),
               server->port());
    std::fflush(stdout);
  }
  int received = 0;
  sigwait(&stop_signals, &received);

  // A worker holds nothing worth saving, so it does not wait for its step.
  if (!on_tcp) unlink(flags.listen.substr(kUnixScheme.size()).c_str());
  const bool is_lost = received == kDeviceLostSignal;
  if (is_lost) std::this_thread::sleep_for(on_tcp ? kLastReplyTime : kLocalLastReplyTime);
  FlushQueuedStreams();
  _exit(is_lost ? EXIT_FAILURE : EXIT_SUCCESS);
}

absl::Status Run(const WorkerFlags& flags, const WorkerProgram& program) {
  if (flags.probe) return program.probe(flags.gpu);
  if (flags.ping_ports.empty()) return Serve(flags, program);
  for (const uint16_t port : flags.ping_ports) RETURN_IF_ERROR(PingWorker(port));
  return absl::OkStatus();
}

}  // namespace

int WorkerMain(std::span<char* const> argv, const WorkerProgram& program) {
  ConfigureAllocator();
  absl::StatusOr<WorkerFlags> flags = ParseWorkerFlags(argv);
  if (flags.ok() && program.probe == nullptr && (flags->probe || flags->gpu != 0)) {
    flags = Invalid("--gpu and --probe are for cistern-worker-cuda");
  }
  if (!flags.ok()) {
    fmt::print(stderr, "{}: {}\n\n{}", program.name, MessageOf(flags.status()), kWorkerUsage);
    return kExitUsage;
  }
  if (flags->help || flags->version) {
    fmt::print("{}", flags->help ? kWorkerUsage : "cistern-worker " CISTERN_VERSION "\n");
    return EXIT_SUCCESS;
  }
  const absl::Status status = Run(*flags, program);
  if (!status.ok()) fmt::print(stderr, "{}: {}\n", program.name, MessageOf(status));
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace cistern
