#include "scheduler/cli/serve_command.h"

#include <chrono>
#include <csignal>
#include <memory>

#include "common/allocator.h"
#include "scheduler/api/grpc/grpc_server.h"
#include "scheduler/api/http/http_server.h"
#include "scheduler/cli/plan/print_plan.h"
#include "scheduler/cli/print.h"
#include "scheduler/cli/shutdown.h"
#include "scheduler/cli/this_process.h"

namespace cistern {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kHousekeepingPeriod(500);

std::string AddressOf(const std::string& host, int port) {
  const bool is_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return is_ipv6 ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

// A hosted model behind its two ports.
class Server {
 public:
  Server(const ServeFlags& flags, HostedModel& model, Shutdown& shutdown)
      : flags_(flags), model_(model), services_(model.services()), shutdown_(shutdown) {}

  // The servers go last, so that each client is told how its request ended.
  ~Server() {
    model_.Stop();
    http_.reset();
    grpc_.reset();
  }

  absl::Status Run() {
    // The ports open first: one that is taken is found at once, and probes are answered meanwhile.
    ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(services_, flags_.host, flags_.grpc_port));
    ASSIGN_OR_RETURN(http_, HttpServer::Start(services_, flags_.host, flags_.http_port));
    if (std::optional<absl::Status> reason = model_.Start()) return *reason;
    Housekeep();
    Print(Announcement()).IgnoreError();  // A server needs no stdout.
    while (true) {
      if (std::optional<absl::Status> reason = shutdown_.WaitFor(kHousekeepingPeriod))
        return *reason;
      Housekeep();
    }
  }

 private:
  void Housekeep() {
    // This refreshes the workers' metrics.
    services_.engine.GetStatus([](const absl::StatusOr<ServerStatus>&) {});
    if (services_.memory.used_bytes() == 0) ReturnFreeHeap();
  }

  std::string Announcement() const {
    const std::string grpc_address = AddressOf(flags_.host, grpc_->port());
    const std::string http_address = AddressOf(flags_.host, http_->port());
    const bool chats = services_.model.chat_template != nullptr;
    return fmt::format(
        "\nServing {}\n  gRPC  {}\n  HTTP  http://{}\n\nTry\n"
        "  cistern generate --server {} 'What is a cistern?'\n"
        "  curl http://{}/v1/{} -H 'Content-Type: application/json' \\\n    -d '{}'\n",
        services_.model.name, grpc_address, http_address, grpc_address, http_address,
        chats ? "chat/completions" : "completions",
        chats ? R"({"messages": [{"role": "user", "content": "What is a cistern?"}]})"
              : R"({"prompt": "A cistern is"})");
  }

  const ServeFlags& flags_;
  HostedModel& model_;
  const Services& services_;
  Shutdown& shutdown_;
  std::unique_ptr<GrpcServer> grpc_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace

absl::Status RunServe(const ServeFlags& flags) {
  if (flags.stop_with_pid) RETURN_IF_ERROR(StopWithProcess(*flags.stop_with_pid));
  ASSIGN_OR_RETURN(PlannedModel planned, PlanModel(flags.model, Purpose::kRun));
  planned.plan.limits.stall_timeout = FromSeconds(flags.stall_timeout_seconds);

  std::signal(SIGPIPE, SIG_IGN);
  AllowAllOpenFiles();
  Shutdown shutdown;
  Log log(flags.log_format);
  ASSIGN_OR_RETURN(const std::unique_ptr<HostedModel> model,
                   HostedModel::Create(flags, planned, shutdown, log));
  Print(PlanAsTable(planned.plan)).IgnoreError();
  return Server(flags, *model, shutdown).Run();
}

}  // namespace cistern
