#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <string>
#include <unordered_map>

#include "scheduler/api/grpc/relay/relay.h"
#include "scheduler/api/grpc/server_call.h"
#include "scheduler/engine/services.h"

namespace cistern::grpc_api {

// Takes calls as they arrive, and runs them and their handlers, under the relay's mutex. It uses a
// completion queue, because the threads behind gRPC's callbacks sleep for 100 ms whenever they have
// been idle for a second.
class Dispatcher {
 public:
  Dispatcher(const Services& services, const Security& security, Relay& relay,
             grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue);

  // Returns once the gRPC server has been shut down and every call is gone.
  void Run();

  // Shuts the queue down and empties it, once Run and the server's Shutdown have both returned.
  void Drain();

  // From any thread. Returns when there is no call, or after `timeout`.
  void WaitForCalls(Clock::duration timeout);

  // These two are also for any thread.
  void RefuseInferenceCalls() { refusing_ = true; }
  bool has_inference_calls() const { return num_inference_calls_ > 0; }

 private:
  void Dispatch(void* tag, bool ok);
  void OnArrival(bool ok);
  absl::Status Admit(ServerCall& call);
  absl::Status FindSlot(CallKind kind, const Upload& upload);
  void CountSlots(CallKind kind, int change);
  void Tick(Clock::time_point now);
  void Remove(ServerCall& call);
  std::atomic<int>& NumCallsIn(CallKind kind) {
    return kind == CallKind::kInference ? num_inference_calls_ : num_control_calls_;
  }

  const Services& services_;
  const Security& security_;
  Relay& relay_;
  grpc::AsyncGenericService& service_;
  grpc::ServerCompletionQueue& queue_;

  std::unordered_map<std::string, Method> methods_;  // By path.
  grpc::Alarm inbox_alarm_;
  const ServerCall::Shared shared_;

  // The call that is yet to arrive. Null once the server has been shut down.
  std::unique_ptr<ServerCall> next_;
  std::atomic<int> num_inference_calls_ = 0;
  std::atomic<int> num_control_calls_ = 0;
  std::atomic<bool> refusing_ = false;

  std::condition_variable_any no_calls_;
  std::unordered_map<ServerCall*, std::unique_ptr<ServerCall>> calls_;
};

}  // namespace cistern::grpc_api
