#include <memory>
#include <optional>
#include <string>

#include "grpc/health/v1/health.pb.h"
#include "scheduler/api/grpc/parse_message.h"
#include "scheduler/api/grpc/services/control_method.h"
#include "scheduler/api/grpc/services/methods.h"
#include "scheduler/engine/services.h"

namespace cistern::grpc_api {
namespace {

using grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

// The empty name stands for the whole server.
bool IsKnown(const std::string& service) {
  return service.empty() || service == "cistern.v1.InferenceService" ||
         service == "cistern.v1.AdminService";
}

Response::ServingStatus HealthOf(const Engine& engine) {
  return engine.state() == ServerState::kServing ? Response::SERVING : Response::NOT_SERVING;
}

std::string Encode(Response::ServingStatus status) {
  Response response;
  response.set_status(status);
  return response.SerializeAsString();
}

class Watch final : public Handler {
 public:
  Watch(Call& call, const Services& services) : Handler(call), engine_(services.engine) {}

  void OnMessage(std::shared_ptr<Body> body) override {
    HealthCheckRequest request;
    if (const absl::Status parsed = ParseMessage(body->Take(), request); !parsed.ok()) {
      call().Finish(parsed);
    } else if (IsKnown(request.service())) {
      Send(HealthOf(engine_));
    } else {
      call().Write(Encode(Response::SERVICE_UNKNOWN));
    }
  }

  void OnTick() override {
    const Response::ServingStatus status = HealthOf(engine_);
    if (sent_ && sent_ != status && call().writable()) Send(status);
  }

 private:
  void Send(Response::ServingStatus status) {
    sent_ = status;
    call().Write(Encode(status));
  }

  const Engine& engine_;
  std::optional<Response::ServingStatus> sent_;
};

}  // namespace

void AddHealthMethods(const Services& services, std::vector<Method>& methods) {
  const std::string service = "/grpc.health.v1.Health/";
  const auto check = [&services](const Asked<HealthCheckRequest>& asked, const Respond& respond) {
    IsKnown(asked.request.service()) ? respond(Encode(HealthOf(services.engine)))
                                     : respond(absl::NotFoundError("service: is unknown"));
  };
  methods.push_back(
      Needing(Privilege::kNone, ControlMethod<HealthCheckRequest>(service + "Check", check)));
  methods.push_back(
      Needing(Privilege::kNone, MethodOf<Watch>(service + "Watch", CallKind::kControl, services)));
}

}  // namespace cistern::grpc_api
