#include "scheduler/api/grpc/grpc_server.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <pthread.h>

#include <chrono>
#include <cstdlib>
#include <optional>
#include <thread>
#include <utility>

#include "scheduler/api/grpc/dispatcher.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/api/grpc/library_log.h"
#include "scheduler/api/grpc/relay/relay.h"

namespace cistern {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kStopGrace = std::chrono::seconds(1);
constexpr milliseconds kMinPingInterval = std::chrono::seconds(5);

// There is no resource quota, at which gRPC would drop calls at random. The relay bounds its input.
void SetLimits(const ServingLimits& limits, grpc::ServerBuilder& builder) {
  const std::pair<const char*, int64_t> arguments[] = {
      // Probing would widen every call's window to megabytes, read or not.
      {GRPC_ARG_HTTP2_BDP_PROBE, 0},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kStreamWindowBytes},
      {GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, kSocketReadBytes},
      {GRPC_ARG_MAX_METADATA_SIZE, kMaxMetadataBytes + grpc_api::StreamTag::kMaxMetadataBytes},
      {GRPC_ARG_MAX_CONCURRENT_STREAMS, limits.max_grpc_calls + MaxControlCalls(limits)},
      {GRPC_ARG_ENABLE_CHANNELZ, 0},
      {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
      {GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kMinPingInterval.count()},
  };
  for (const auto& [name, value] : arguments) {
    builder.AddChannelArgument(name, static_cast<int>(value));
  }
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
}

}  // namespace

void LimitGrpcReads() { setenv("GRPC_EXPERIMENTS", "-tcp_read_chunks", /*replace=*/0); }

struct GrpcServer::Parts {
  Services services;
  std::optional<grpc_api::Relay> relay;
  grpc::AsyncGenericService service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::unique_ptr<grpc::Server> server;
  std::optional<grpc_api::Dispatcher> dispatcher;
  std::thread thread;
};

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const Services& services,
                                                              const Security& security,
                                                              const std::string& host, int port) {
  auto parts = std::make_unique<Parts>(services);
  ASSIGN_OR_RETURN(Descriptor socket, Listen("gRPC", host, port));
  parts->relay.emplace(std::move(socket), services.limits, security);

  KeepPeerErrorsOutOfGrpcLog();
  grpc::ServerBuilder builder;
  SetLimits(services.limits, builder);
  builder.RegisterAsyncGenericService(&parts->service);
  parts->queue = builder.AddCompletionQueue();
  parts->server = builder.BuildAndStart();
  if (!parts->server) return absl::InternalError("cannot start the gRPC server");

  auto& dispatcher = parts->dispatcher.emplace(parts->services, security, *parts->relay,
                                               parts->service, *parts->queue);
  parts->thread = std::thread([&dispatcher] {
    pthread_setname_np(pthread_self(), "grpc");
    dispatcher.Run();
  });
  const absl::Status started = parts->relay->Start([&library = *parts->server](int descriptor) {
    grpc::AddInsecureChannelFromFd(&library, descriptor);
  });
  std::unique_ptr<GrpcServer> server(new GrpcServer(std::move(parts)));
  RETURN_IF_ERROR(started);
  return server;
}

GrpcServer::GrpcServer(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

GrpcServer::~GrpcServer() { Stop(); }

int GrpcServer::port() const { return parts_->relay->port(); }

void GrpcServer::BeginDrain() { parts_->dispatcher->RefuseInferenceCalls(); }

bool GrpcServer::drained() const {
  return !parts_->dispatcher->has_inference_calls() && parts_->relay->AllDelivered();
}

void GrpcServer::Stop() {
  if (!parts_->thread.joinable()) return;
  parts_->relay->StopAccepting();
  // gRPC's own grace period would also wait for idle clients to hang up.
  parts_->dispatcher->WaitForCalls(kStopGrace);
  // The library's GOAWAY has an error code, which a gRPC client reports on its stderr.
  parts_->relay->SendAwayIdle();
  parts_->server->Shutdown(std::chrono::system_clock::now());
  parts_->thread.join();
  parts_->relay->Stop();
  parts_->dispatcher->Drain();
}

}  // namespace cistern
