#include "scheduler/client/server_channel.h"

#include <absl/strings/ascii.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <cstdlib>

#include "common/rpc/grpc_lifetime.h"
#include "common/rpc/grpc_status.h"
#include "scheduler/api/grpc/library_log.h"
#include "scheduler/api/key_file.h"

namespace cistern {
namespace {

constexpr char kKeyVariable[] = "CISTERN_API_KEY";

// Empty if there is none.
absl::StatusOr<std::string> KeyOf(const ClientOptions& options) {
  if (!options.key_file.empty()) {
    ASSIGN_OR_RETURN(const std::vector<std::string> keys, ReadKeyFile(options.key_file));
    return keys.front();
  }
  const char* const value = std::getenv(kKeyVariable);
  std::string key(absl::StripAsciiWhitespace(value != nullptr ? value : ""));
  RETURN_IF_ERROR(WithContext(CheckKey(key), kKeyVariable));
  return key;
}

bool UsesTls(const ClientOptions& options) {
  return options.tls || !options.tls_files.peer_ca.empty() ||
         !options.tls_files.certificate.empty() || !options.tls_server_name.empty();
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsOf(
    const ClientOptions& options) {
  if (!UsesTls(options)) return grpc::InsecureChannelCredentials();
  ASSIGN_OR_RETURN(const TlsIdentity identity, LoadTls(options.tls_files));
  KeepPeerErrorsOutOfGrpcLog();
  return grpc::SslCredentials({.pem_root_certs = identity.pem.peer_ca,
                               .pem_private_key = identity.pem.key,
                               .pem_cert_chain = identity.pem.certificate});
}

}  // namespace

absl::StatusOr<ServerChannel> ServerChannel::Open(const ClientOptions& options) {
  ASSIGN_OR_RETURN(std::string key, KeyOf(options));
  ASSIGN_OR_RETURN(const auto credentials, CredentialsOf(options));
  grpc::ChannelArguments arguments;
  // `http_proxy` is set for the hub's sake, and would send even a loopback call through the proxy.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // By default the pause between tries grows to two minutes, long after a server is back.
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  if (!options.tls_server_name.empty()) arguments.SetSslTargetNameOverride(options.tls_server_name);
  KeepGrpcUntilExit();
  return ServerChannel(options, std::move(key),
                       grpc::CreateCustomChannel(options.server, credentials, arguments));
}

std::unique_ptr<grpc::ClientContext> ServerChannel::NewContext() const {
  auto context = std::make_unique<grpc::ClientContext>();
  if (!key_.empty()) context->AddMetadata("authorization", "Bearer " + key_);
  return context;
}

absl::Status ServerChannel::Explain(const grpc::Status& status) const {
  if (status.error_code() == grpc::UNAUTHENTICATED && key_.empty()) {
    return absl::UnauthenticatedError(
        fmt::format("the server needs a key: give --api-key-file, or set {}", kKeyVariable));
  }
  if (status.error_code() != grpc::UNAVAILABLE) return FromGrpcStatus(status);
  switch (channel_->GetState(/*try_to_connect=*/false)) {
    case GRPC_CHANNEL_READY:
      return FromGrpcStatus(status);
    case GRPC_CHANNEL_IDLE:
      return WithContext(FromGrpcStatus(status), "lost the server at " + options_.server);
    default:
      return absl::UnavailableError(WhyNoConnection(status.error_message()));
  }
}

// gRPC tells the causes apart only in the words of its message.
std::string ServerChannel::WhyNoConnection(const std::string& message) const {
  const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  const std::string& address = options_.server;
  if (says("Peer name")) {
    return fmt::format("the certificate of {} is for another name: give --tls-server-name",
                       address);
  }
  const bool hung_up = says("Socket closed") || says("reset by peer") || says("Broken pipe") ||
                       says("Endpoint read failed") || says("Delayed close");
  if (UsesTls(options_) && (hung_up || says("andshake") || says("TSI"))) {
    return fmt::format(
        "TLS with {} failed: check that it has TLS, that --tls-ca signed its certificate, and that "
        "it accepts --tls-cert or needs none",
        address);
  }
  return fmt::format("no gRPC server answers at {}: {}", address,
                     hung_up ? "if it has TLS, give --tls or --tls-ca"
                             : "start one with `cistern serve`, or give --server");
}

}  // namespace cistern
