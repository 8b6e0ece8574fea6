#include "worker/service/worker_server.h"

#include <absl/strings/numbers.h>
#include <fcntl.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <future>
#include <limits>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "cistern/worker/v1/worker.grpc.pb.h"
#include "common/os/allocator.h"
#include "common/os/tcp_listener.h"
#include "common/rpc/grpc_status.h"
#include "common/rpc/worker_address.h"
#include "common/rpc/worker_codec.h"
#include "worker/service/initializer.h"
#include "worker/service/scheduler_lease.h"
#include "worker/service/step_stream.h"
#include "worker/service/token_gate.h"

namespace cistern {
namespace {

namespace proto = worker::v1;

constexpr std::chrono::milliseconds kStreamPoll(200);
constexpr int64_t kMaxStepTimeoutMs = std::numeric_limits<int32_t>::max();

void Say(std::string_view line) {
  std::fputs(fmt::format("cistern-worker: {}\n", line).c_str(), stderr);
}

std::string_view HeaderOf(const grpc::ServerContext& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// Calls are synchronous, so that each has a thread to work on. The exception is
// FinishAndRelease, which may wait for a step and must not hold a thread meanwhile.
class Service final
    : public proto::WorkerService::WithAsyncMethod_FinishAndRelease<proto::WorkerService::Service> {
 public:
  Service(const WorkerServer::Options& options, Worker& worker)
      : options_(options),
        worker_(worker),
        initializer_(options, worker),
        lease_(std::bind_front(&Service::OnNewScheduler, this)) {}

  grpc::Status Initialize(grpc::ServerContext* context, const proto::InitializeRequest* request,
                          proto::InitializeResponse* response) override {
    return Answer(*context, &SchedulerLease::EnterOrTakeOver, [&] {
      step_timeout_ = std::chrono::milliseconds(
          std::clamp<int64_t>(request->step_timeout_ms(), 0, kMaxStepTimeoutMs));
      return initializer_.Run(*request, *response);
    });
  }

  grpc::Status Connect(grpc::ServerContext* context, const proto::ConnectRequest* request,
                       proto::ConnectResponse* response) override {
    return Answer(*context, &SchedulerLease::Enter, [&]() -> absl::Status {
      const std::vector<std::string> offers(request->offers().begin(), request->offers().end());
      ASSIGN_OR_RETURN(const BackendReport report,
                       worker_.Connect(Epoch(request->epoch()), offers));
      response->set_backend(report.description);
      response->set_warning(report.warning);
      response->set_memory(report.memory);
      ReturnFreeHeap();
      return absl::OkStatus();
    });
  }

  grpc::Status Step(grpc::ServerContext* context, StepStream* stream) override {
    return Answer(*context, &SchedulerLease::EnterOrTakeOver, [&] {
      uint64_t epoch = 0;
      if (!absl::SimpleAtoi(std::string(HeaderOf(*context, kEpochHeader)), &epoch)) {
        return Invalid("the stream names no epoch");
      }
      absl::Status status = HoldEpoch(Epoch(epoch), *context, *stream);
      if (!status.ok()) Say(MessageOf(status));
      return status;
    });
  }

  grpc::Status GetState(grpc::ServerContext* context, const proto::GetStateRequest* /*request*/,
                        proto::GetStateResponse* response) override {
    const absl::Status status = CheckToken(*context);
    if (status.ok()) ToProto(worker_.GetState(), *response);
    return ToGrpcStatus(status);
  }

  grpc::Status Sleep(grpc::ServerContext* context, const proto::SleepRequest* request,
                     proto::SleepResponse* response) override {
    return Answer(*context, &SchedulerLease::Enter, [&] {
      const absl::StatusOr<int64_t> freed_bytes = worker_.Sleep(Epoch(request->epoch()));
      ReturnFreeHeap();
      response->set_freed_bytes(freed_bytes.value_or(0));
      return freed_bytes.status();
    });
  }

  grpc::Status Wake(grpc::ServerContext* context, const proto::WakeRequest* request,
                    proto::WakeResponse* response) override {
    return Answer(*context, &SchedulerLease::Enter, [&] {
      const absl::StatusOr<int64_t> taken_bytes = worker_.Wake(Epoch(request->epoch()));
      response->set_taken_bytes(taken_bytes.value_or(0));
      return taken_bytes.status();
    });
  }

  // Unless this fails, `acknowledge` is called.
  grpc::Status StartRelease(const grpc::ServerContext& context,
                            const proto::FinishAndReleaseRequest& request,
                            Worker::Acknowledge acknowledge) {
    return Answer(context, &SchedulerLease::Enter, [&] {
      Release release;
      FromProto(request, release);
      worker_.FinishAndRelease(std::move(release), std::move(acknowledge));
      return absl::OkStatus();
    });
  }

 private:
  void OnNewScheduler(std::string_view scheduler) {
    worker_.ForgetEpochs();
    if (IsUnixAddress(options_.address)) return;
    Say(fmt::format("serving scheduler {}", scheduler));
  }

  absl::Status CheckToken(const grpc::ServerContext& context) const {
    const std::string& token = options_.credentials.token;
    if (token.empty() || IsToken(HeaderOf(context, kTokenHeader), token)) return absl::OkStatus();
    return absl::UnauthenticatedError(kWrongToken);
  }

  // Runs `body` for a caller that has the token and is let in.
  grpc::Status Answer(const grpc::ServerContext& context,
                      SchedulerLease::Guard (SchedulerLease::*enter)(std::string_view),
                      absl::FunctionRef<absl::Status()> body) {
    if (const absl::Status token = CheckToken(context); !token.ok()) return ToGrpcStatus(token);
    const SchedulerLease::Guard guard = (lease_.*enter)(HeaderOf(context, kSchedulerHeader));
    if (guard == nullptr) return {grpc::UNAVAILABLE, "it serves another scheduler"};
    const absl::Status status = body();
    if (absl::IsInternal(status)) options_.on_device_lost();
    return ToGrpcStatus(status);
  }

  // The epoch ends with its stream, and no later epoch does. A step that waits for another rank
  // does not read the stream, so a second thread watches it.
  absl::Status HoldEpoch(Epoch epoch, const grpc::ServerContext& context, StepStream& stream) {
    std::promise<void> steps_ended;
    const std::jthread watcher([&, ended = steps_ended.get_future()] {
      while (ended.wait_for(kStreamPoll) == std::future_status::timeout) {
        if (context.IsCancelled()) break;
      }
      const std::jthread ender([&] { worker_.EndEpoch(epoch); });  // It waits for the step.
      ExitUnlessStepsEnd(ended);
    });
    absl::Status status = RunSteps(worker_, stream);
    steps_ended.set_value();
    return status;
  }

  // A step that hangs, as in a GPU's driver, would block every later epoch while the worker went on
  // answering probes. Only a new process mends that.
  void ExitUnlessStepsEnd(const std::future<void>& ended) {
    const std::chrono::milliseconds limit =
        std::max(step_timeout_.load(), options_.scheduler_timeout);
    if (ended.wait_for(limit) == std::future_status::ready) return;
    Say("exiting, as a step is still running long after its scheduler gave up on it");
    options_.on_device_lost();
  }

  const WorkerServer::Options& options_;
  Worker& worker_;
  Initializer initializer_;
  SchedulerLease lease_;
  std::atomic<std::chrono::milliseconds> step_timeout_{};  // The latest scheduler's.
};

// A FinishAndRelease call. The completion queue returns it twice: on arrival, and once answered.
struct ReleaseCall {
  grpc::ServerContext context;
  proto::FinishAndReleaseRequest request;
  grpc::ServerAsyncResponseWriter<proto::FinishAndReleaseResponse> writer{&context};
  bool has_arrived = false;
};

void ExpectRelease(Service& service, grpc::ServerCompletionQueue& queue) {
  auto* call = new ReleaseCall;
  service.RequestFinishAndRelease(&call->context, &call->request, &call->writer, &queue, &queue,
                                  call);
}

// Until the queue is shut down. gRPC 1.51's callback API would be shorter, but it starts a thread
// for every two cores, and these sleep for 100 ms after each idle second, as would a release.
void ServeReleases(Service& service, grpc::ServerCompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
    auto* call = static_cast<ReleaseCall*>(tag);
    if (!ok || std::exchange(call->has_arrived, true)) {
      delete call;
      continue;
    }
    ExpectRelease(service, queue);
    const grpc::Status started =
        service.StartRelease(call->context, call->request, [call](const absl::Status& status) {
          call->writer.Finish({}, ToGrpcStatus(status), call);
        });
    if (!started.ok()) call->writer.FinishWithError(started, call);
  }
}

std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const WorkerCredentials& credentials) {
  if (!credentials.uses_tls()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = credentials.peer_ca;
  tls.pem_key_cert_pairs = {{credentials.key, credentials.certificate}};
  return grpc::SslServerCredentials(tls);
}

void SetConnectionRules(const WorkerServer::Options& options, grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);  // Allow any number of pings.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  if (IsUnixAddress(options.address)) return;  // A Unix socket closes when the scheduler dies.

  const int half_ms = static_cast<int>(options.scheduler_timeout.count() / 2);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, half_ms);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, half_ms);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

// As in gRPC, 0.0.0.0 stands for IPv6's addresses too, if the host has any.
absl::StatusOr<Descriptor> OpenPort(const std::string& address) {
  const std::optional<std::string> host = HostOf(address);
  int port = 0;
  if (!host || !absl::SimpleAtoi(address.substr(address.rfind(':') + 1), &port)) {
    return Invalid("cannot listen on {}", address);
  }
  if (host == "0.0.0.0" || host == "::") {
    absl::StatusOr<Descriptor> both = OpenListener("a scheduler", "::", port);
    return both.ok() ? std::move(both) : OpenListener("a scheduler", "0.0.0.0", port);
  }
  return OpenListener("a scheduler", *host, port);
}

class GrpcWorkerServer final : public WorkerServer {
 public:
  GrpcWorkerServer(Options options, Worker& worker)
      : options_(std::move(options)), worker_(worker), service_(options_, worker) {}

  ~GrpcWorkerServer() override {
    if (server_ == nullptr) return;
    gate_.reset();
    worker_.EndEpoch(worker_.epoch());  // Shutdown waits for the releases that are parked.
    server_->Shutdown(std::chrono::system_clock::now());
    release_queue_->Shutdown();
    release_thread_.join();
  }

  int port() const override { return port_; }

  absl::Status Listen() {
    grpc::ServerBuilder builder;
    Descriptor gated_port;
    // On a Unix socket its permissions keep strangers from the library, and with TLS the handshake
    // does.
    if (!IsUnixAddress(options_.address) && !options_.credentials.uses_tls()) {
      ASSIGN_OR_RETURN(gated_port, OpenPort(options_.address));
    } else {
      builder.AddListeningPort(options_.address, CredentialsFor(options_.credentials), &port_);
    }
    SetConnectionRules(options_, builder);
    builder.RegisterService(&service_);
    // The capacity bounds a step, and is not known yet.
    builder.SetMaxReceiveMessageSize(-1);
    release_queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::UnavailableError("cannot listen on " + options_.address);
    ExpectRelease(service_, *release_queue_);
    release_thread_ = std::thread([this] { ServeReleases(service_, *release_queue_); });
    if (gated_port.valid()) {
      port_ = LocalPort(gated_port);
      gate_.emplace(std::move(gated_port), options_.credentials.token,
                    std::bind_front(&GrpcWorkerServer::Serve, this));
    }
    return absl::OkStatus();
  }

 private:
  void Serve(const Descriptor& connection) {
    // A ping that is stuck behind other bytes would never time out.
    SetOption(connection, IPPROTO_TCP, TCP_USER_TIMEOUT,
              static_cast<int>(options_.scheduler_timeout.count() / 2));
    const int for_library = fcntl(connection.get(), F_DUPFD_CLOEXEC, 0);
    if (for_library >= 0) grpc::AddInsecureChannelFromFd(server_.get(), for_library);
  }

  const Options options_;
  Worker& worker_;
  Service service_;
  int port_ = 0;
  std::unique_ptr<grpc::ServerCompletionQueue> release_queue_;
  std::unique_ptr<grpc::Server> server_;
  std::thread release_thread_;
  std::optional<TokenGate> gate_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerServer>> WorkerServer::Start(Options options, Worker& worker) {
  auto server = std::make_unique<GrpcWorkerServer>(std::move(options), worker);
  RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace cistern
