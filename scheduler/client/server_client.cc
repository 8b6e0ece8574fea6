#include "scheduler/client/server_client.h"

#include <utility>

#include "cistern/v1/inference.grpc.pb.h"
#include "scheduler/client/server_channel.h"

namespace cistern {
struct ServerClient::Stubs {
  explicit Stubs(ServerChannel opened) : server(std::move(opened)) {}

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(Stub& stub,
                                grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*)) const {
    Response response;
    RETURN_IF_ERROR(
        server.Explain((stub.*method)(server.NewContext().get(), Request(), &response)));
    return response;
  }

  ServerChannel server;
  v1::InferenceService::Stub inference{server.channel()};
  v1::AdminService::Stub admin{server.channel()};
};

absl::StatusOr<ServerClient> ServerClient::Open(const ClientOptions& options) {
  ASSIGN_OR_RETURN(ServerChannel server, ServerChannel::Open(options));
  return ServerClient(std::make_shared<Stubs>(std::move(server)));
}

absl::Status ServerClient::Generate(
    const v1::GenerateRequest& request,
    const std::function<absl::Status(const v1::GenerateResponse&)>& on_part,
    const std::stop_token& stop) const {
  const std::unique_ptr<grpc::ClientContext> context = stubs_->server.NewContext();
  const std::stop_callback cancel(stop, [&context] { context->TryCancel(); });
  const auto stream = stubs_->inference.Generate(context.get(), request);
  absl::Status delivered;
  for (v1::GenerateResponse part; stream->Read(&part);) {
    if (delivered.ok()) delivered = on_part(part);
    if (!delivered.ok()) context->TryCancel();
  }
  delivered.Update(stubs_->server.Explain(stream->Finish()));
  return delivered;
}

absl::StatusOr<v1::GetModelInfoResponse> ServerClient::GetModelInfo() const {
  return stubs_->Call(stubs_->inference, &v1::InferenceService::Stub::GetModelInfo);
}

absl::StatusOr<v1::GetStatusResponse> ServerClient::GetStatus() const {
  return stubs_->Call(stubs_->admin, &v1::AdminService::Stub::GetStatus);
}

absl::StatusOr<v1::FlushCacheResponse> ServerClient::FlushCache() const {
  return stubs_->Call(stubs_->admin, &v1::AdminService::Stub::FlushCache);
}

absl::StatusOr<v1::SleepResponse> ServerClient::Sleep() const {
  return stubs_->Call(stubs_->admin, &v1::AdminService::Stub::Sleep);
}

absl::StatusOr<v1::WakeResponse> ServerClient::Wake() const {
  return stubs_->Call(stubs_->admin, &v1::AdminService::Stub::Wake);
}

}  // namespace cistern
