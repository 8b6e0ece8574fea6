#include <cstdint>
#include <string>
#include <utility>

#include "cistern/v1/inference.pb.h"
#include "scheduler/api/grpc/services/control_method.h"
#include "scheduler/api/grpc/services/methods.h"
#include "scheduler/api/grpc/status_codec.h"
#include "scheduler/engine/services.h"

namespace cistern::grpc_api {
namespace {

v1::FlushCacheResponse FlushCacheResponse(const Flushed& flushed) {
  v1::FlushCacheResponse response;
  response.set_freed_blocks(flushed.num_blocks);
  return response;
}

v1::SleepResponse SleepResponse(int64_t freed_bytes) {
  v1::SleepResponse response;
  response.set_freed_bytes(freed_bytes);
  return response;
}

v1::WakeResponse WakeResponse(int64_t taken_bytes) {
  v1::WakeResponse response;
  response.set_taken_bytes(taken_bytes);
  return response;
}

// Asks the engine, and responds with `encode(result)`.
template <typename Request, typename T, typename Encode>
Method AdminMethod(const std::string& name, Privilege privilege, Engine& engine,
                   void (Engine::*ask)(Engine::Reply<T>), Encode encode) {
  const auto serve = [&engine, ask, encode](const Asked<Request>& /*asked*/, Respond respond) {
    (engine.*ask)(Encoded(std::move(respond), encode));
  };
  return Needing(privilege, ControlMethod<Request>("/cistern.v1.AdminService/" + name, serve));
}

}  // namespace

void AddAdminMethods(const Services& services, std::vector<Method>& methods) {
  Engine& engine = services.engine;
  methods.push_back(AdminMethod<v1::GetStatusRequest>("GetStatus", Privilege::kInspect, engine,
                                                      &Engine::GetStatus, ToProto));
  methods.push_back(AdminMethod<v1::FlushCacheRequest>("FlushCache", Privilege::kControl, engine,
                                                       &Engine::FlushCache, FlushCacheResponse));
  // A caller that leaves drops the hold, which calls off a sleep that still waits.
  const auto sleep = [&engine](const Asked<v1::SleepRequest>& asked, Respond respond) {
    *asked.hold = engine.BeginSleep(Encoded(std::move(respond), SleepResponse));
  };
  methods.push_back(Needing(Privilege::kControl, ControlMethod<v1::SleepRequest>(
                                                     "/cistern.v1.AdminService/Sleep", sleep)));
  methods.push_back(AdminMethod<v1::WakeRequest>("Wake", Privilege::kControl, engine, &Engine::Wake,
                                                 WakeResponse));
}

}  // namespace cistern::grpc_api
