#include "scheduler/api/grpc/grpc_server.h"

#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <pthread.h>

#include <chrono>
#include <cstdlib>
#include <optional>
#include <thread>
#include <utility>

#include "scheduler/api/grpc/dispatcher.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/api/grpc/listener.h"
#include "scheduler/api/grpc/tls_log.h"
#include "scheduler/api/tls_memory.h"

namespace cistern {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kStopGrace = std::chrono::seconds(1);

// A connection with no call gives up its place after this long. Clients reconnect by themselves.
constexpr milliseconds kMaxIdle = std::chrono::minutes(1);
constexpr milliseconds kMinPingInterval = std::chrono::seconds(5);

void SetLimits(const Services& services, grpc::ServerBuilder& builder) {
  const ServingLimits& limits = services.limits;
  const std::pair<const char*, int64_t> arguments[] = {
      // Probing would widen every call's window to megabytes, read or not.
      {GRPC_ARG_HTTP2_BDP_PROBE, 0},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kStreamWindowBytes},
      {GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, kSocketReadBytes},
      {GRPC_ARG_MAX_METADATA_SIZE, kMaxMetadataBytes},
      {GRPC_ARG_MAX_CONCURRENT_STREAMS, limits.max_grpc_calls + MaxControlCalls(limits)},
      // gRPC would check this only once it has buffered the message. ReadGate does it sooner.
      {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, -1},
      {GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0},
      {GRPC_ARG_ENABLE_CHANNELZ, 0},
      {GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, limits.stall_timeout.count()},
      {GRPC_ARG_MAX_CONNECTION_IDLE_MS, kMaxIdle.count()},
      {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
      {GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kMinPingInterval.count()},
  };
  for (const auto& [name, value] : arguments) {
    builder.AddChannelArgument(name, static_cast<int>(value));
  }
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);

  // The last resort, against a peer that games HTTP/2 itself: at the quota, gRPC drops calls at
  // random. It covers only this server, and sees about half of a call and all of a message.
  grpc::ResourceQuota quota;
  const int64_t own_bytes = GrpcMemoryBytes(limits) + (limits.tls ? GrpcTlsBytes(limits) : 0);
  quota.Resize(own_bytes / 2 + services.memory.bodies().total_bytes());
  builder.SetResourceQuota(quota);
}

std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const Security& security) {
  if (!security.uses_tls()) return grpc::InsecureServerCredentials();
  QuietenTlsLog();
  grpc::SslServerCredentialsOptions options(
      security.wants_client_certificates()
          ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
          : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  const TlsFiles& pem = security.tls.pem;
  options.pem_root_certs = pem.peer_ca;
  options.pem_key_cert_pairs = {{.private_key = pem.key, .cert_chain = pem.certificate}};
  return grpc::SslServerCredentials(options);
}

}  // namespace

void TameGrpc() { setenv("GRPC_EXPERIMENTS", "-tcp_read_chunks", /*replace=*/0); }

struct GrpcServer::Parts {
  Services services;
  std::unique_ptr<grpc_api::Listener> listener;
  grpc::AsyncGenericService service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;
  std::unique_ptr<grpc::Server> server;
  std::optional<grpc_api::Dispatcher> dispatcher;
  std::thread thread;
};

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const Services& services,
                                                              const Security& security,
                                                              const std::string& host, int port) {
  auto parts = std::make_unique<Parts>(services);
  ASSIGN_OR_RETURN(Descriptor socket, Listen("gRPC", host, port));
  parts->listener = std::make_unique<grpc_api::Listener>(std::move(socket), services.limits);

  grpc::ServerBuilder builder;
  SetLimits(services, builder);
  builder.RegisterAsyncGenericService(&parts->service);
  parts->queue = builder.AddCompletionQueue();
  parts->acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      CredentialsFor(security));
  parts->server = builder.BuildAndStart();
  if (!parts->server) return absl::InternalError("cannot start the gRPC server");

  auto& dispatcher = parts->dispatcher.emplace(parts->services, security.access, *parts->listener,
                                               parts->service, *parts->queue);
  parts->thread = std::thread([&dispatcher] {
    pthread_setname_np(pthread_self(), "grpc");
    dispatcher.Run();
  });
  parts->listener->Start([&acceptor = *parts->acceptor](int descriptor) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.fd = descriptor;
    acceptor.HandleNewConnection(&connection);
  });
  return std::unique_ptr<GrpcServer>(new GrpcServer(std::move(parts)));
}

GrpcServer::GrpcServer(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

GrpcServer::~GrpcServer() { Stop(); }

int GrpcServer::port() const { return parts_->listener->port(); }

void GrpcServer::BeginDrain() { parts_->dispatcher->RefuseInferenceCalls(); }

bool GrpcServer::drained() const {
  return !parts_->dispatcher->has_inference_calls() && parts_->listener->AllDelivered();
}

void GrpcServer::Stop() {
  if (!parts_->thread.joinable()) return;
  parts_->listener->Stop();
  // gRPC's own grace period would also wait for idle clients to hang up.
  parts_->dispatcher->WaitForCalls(kStopGrace);
  parts_->server->Shutdown(std::chrono::system_clock::now());
  parts_->thread.join();
  parts_->dispatcher->Drain();
}

}  // namespace cistern
