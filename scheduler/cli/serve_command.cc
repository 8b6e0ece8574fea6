#include "scheduler/cli/serve_command.h"

#include <chrono>
#include <csignal>
#include <memory>
#include <thread>

#include "common/os/allocator.h"
#include "common/os/awake_clock.h"
#include "common/os/queued_streams.h"
#include "scheduler/api/grpc/grpc_server.h"
#include "scheduler/api/http/http_server.h"
#include "scheduler/api/socket.h"
#include "scheduler/api/tcp.h"
#include "scheduler/api/tls_memory.h"
#include "scheduler/cli/print.h"
#include "scheduler/plan/print_plan.h"
#include "scheduler/server/shutdown.h"
#include "scheduler/server/this_process.h"

namespace cistern {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kHousekeepingPeriod(500);
constexpr milliseconds kDrainPoll(5);

std::string AddressOf(const std::string& host, int port) {
  const bool is_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return is_ipv6 ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

// The ports are closed again, as nothing would answer on them during a download.
absl::Status CheckPortsAreFree(const ServeFlags& flags) {
  ASSIGN_OR_RETURN(const Descriptor grpc, Listen("gRPC", flags.host, flags.grpc_port));
  return Listen("HTTP", flags.host, flags.http_port).status();
}

// The arguments that the two example clients in the announcement need for TLS and keys.
struct ClientWords {
  std::string generate;
  std::string curl;
};

ClientWords ClientWordsFor(const SecurityFlags& flags) {
  ClientWords words;
  if (!flags.api_key_file.empty()) {
    words.generate += " --api-key-file " + flags.api_key_file;
    words.curl += R"( -H "Authorization: Bearer $CISTERN_API_KEY")";
  }
  if (!flags.tls.certificate.empty()) {
    words.generate += " --tls-ca CA.pem";
    words.curl += " --cacert CA.pem";
  }
  if (!flags.tls.peer_ca.empty()) {
    words.generate += " --tls-cert CLIENT.pem --tls-key CLIENT.key";
    words.curl += " --cert CLIENT.pem --key CLIENT.key";
  }
  return words;
}

// A hosted model behind its two ports.
class Server {
 public:
  Server(const ServeFlags& flags, const Security& security, HostedModel& model, Shutdown& shutdown,
         Log& log)
      : flags_(flags),
        security_(security),
        model_(model),
        services_(model.services()),
        shutdown_(shutdown),
        log_(log) {}

  // The servers go last, so that each client is told how its request ended.
  ~Server() {
    model_.Stop();
    http_.reset();
    grpc_.reset();
  }

  absl::Status Run() {
    ConfigureTls(security_);
    // The ports open first: one that is taken is found at once, and probes are answered meanwhile.
    ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(services_, security_, flags_.host, flags_.grpc_port));
    ASSIGN_OR_RETURN(http_,
                     HttpServer::Start(services_, security_, log_, flags_.host, flags_.http_port));
    std::optional<absl::Status> reason = model_.Start();
    if (!reason) {
      Housekeep();
      Print(Announcement()).IgnoreError();  // A server needs no stdout.
      while (!(reason = shutdown_.WaitFor(kHousekeepingPeriod))) Housekeep();
    }
    if (reason->ok()) Drain();
    return *reason;
  }

 private:
  void Housekeep() {
    // This refreshes the workers' metrics.
    services_.engine.GetStatus([](const absl::StatusOr<ServerStatus>&) {});
    if (services_.memory.used_bytes() == 0) ReturnFreeHeap();
  }

  // Every request belongs to a call or a connection, and lasts until its reply has been delivered.
  // So it is the servers that know when all are done. They go on answering probes meanwhile.
  void Drain() {
    const double seconds = flags_.drain_timeout_seconds;
    AwakeClock clock;
    const AwakeClock::TimePoint deadline = clock.Now() + FromSeconds(seconds);
    model_.RefuseRequests();
    grpc_->BeginDrain();
    http_->BeginDrain();
    log_.Info("draining: a second signal stops at once", {{"timeout_seconds", seconds}});
    while (!shutdown_.urgent()) {
      std::this_thread::sleep_for(kDrainPoll);
      if (grpc_->drained() && http_->drained()) {
        log_.Info("drained");
        return;
      }
      if (clock.Now() >= deadline) {
        log_.Info("the --drain-timeout has passed, so the requests that are left will fail");
        model_.Stop(absl::UnavailableError(fmt::format(
            "the server is shutting down, and the request outlasted its --drain-timeout of {:g} "
            "seconds",
            seconds)));
        return;
      }
    }
  }

  std::string Announcement() const {
    const std::string address = AddressOf(flags_.host, grpc_->port());
    const std::string url = fmt::format("{}://{}", security_.uses_tls() ? "https" : "http",
                                        AddressOf(flags_.host, http_->port()));
    const ClientWords words = ClientWordsFor(flags_.security);
    const bool chats = services_.model.chat_template != nullptr;
    return fmt::format(
        "\nServing {}\n  gRPC  {}\n  HTTP  {}\n\nTry\n"
        "  cistern generate --server {}{} 'What is a cistern?'\n"
        "  curl {}/v1/{} -H 'Content-Type: application/json' \\\n   {} -d '{}'\n",
        services_.model.name, address, url, address, words.generate, url,
        chats ? "chat/completions" : "completions", words.curl,
        chats ? R"({"messages": [{"role": "user", "content": "What is a cistern?"}]})"
              : R"({"prompt": "A cistern is"})");
  }

  const ServeFlags& flags_;
  const Security& security_;
  HostedModel& model_;
  const Services& services_;
  Shutdown& shutdown_;
  Log& log_;
  std::unique_ptr<GrpcServer> grpc_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace

absl::Status RunServe(const ServeFlags& flags) {
  ExitOnStopSignals();
  // A server outlives its terminal, and whatever reads its output.
  std::signal(SIGHUP, SIG_IGN);
  QueueStdout();
  QueueStderr();
  if (flags.stop_with_pid) RETURN_IF_ERROR(StopWithProcess(*flags.stop_with_pid));
  if (flags.model.sizing.tls) RETURN_IF_ERROR(TakeOverTlsHeap());
  ASSIGN_OR_RETURN(const LoadedSecurity loaded, LoadSecurity(flags.security, flags.host));
  const auto check_ports = [&flags] { return CheckPortsAreFree(flags); };
  ASSIGN_OR_RETURN(PlannedModel planned, PlanModel(flags.model, Purpose::kRun, check_ports));
  planned.plan.limits.stall_timeout = FromSeconds(flags.stall_timeout_seconds);
  LimitTlsBuffers();  // Not before the download, as libcurl may ask for larger ones.

  std::signal(SIGPIPE, SIG_IGN);
  AllowAllOpenFiles();
  Shutdown shutdown;
  Log log(flags.log_format);
  for (const std::string& warning : loaded.warnings) log.Warning(warning);
  ASSIGN_OR_RETURN(const std::unique_ptr<HostedModel> model,
                   HostedModel::Create(flags, planned, shutdown, log));
  Print(PlanAsTable(planned.plan)).IgnoreError();
  return Server(flags, loaded.security, *model, shutdown, log).Run();
}

}  // namespace cistern
