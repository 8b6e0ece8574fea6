#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "scheduler/api/grpc/listener.h"
#include "scheduler/api/grpc/read_gate.h"
#include "scheduler/api/grpc/server_call.h"
#include "scheduler/api/services.h"

namespace cistern::grpc_api {

// The server's one thread: takes calls as they arrive, and runs them and their handlers. It uses a
// completion queue, because the threads behind gRPC's callbacks sleep for 100 ms whenever they have
// been idle for a second.
class Dispatcher {
 public:
  Dispatcher(const Services& services, const AccessPolicy& access, const Listener& listener,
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
  absl::StatusOr<KeyId> TakePlace(const ServerCall& call, const Method& method);
  void Remove(ServerCall& call);
  std::atomic<int>& NumCallsIn(Lane lane) {
    return lane == Lane::kInference ? num_inference_calls_ : num_control_calls_;
  }

  const Services& services_;
  const AccessPolicy& access_;
  const Listener& listener_;
  grpc::AsyncGenericService& service_;
  grpc::ServerCompletionQueue& queue_;

  std::unordered_map<std::string, Method> methods_;  // By path.
  grpc::Alarm inbox_alarm_;
  ReadGate gate_;
  const ServerCall::Shared shared_;

  std::unique_ptr<ServerCall> next_;  // Yet to arrive. Null once the server has been shut down.
  std::atomic<int> num_inference_calls_ = 0;
  std::atomic<int> num_control_calls_ = 0;
  std::atomic<bool> refusing_ = false;

  // Only this thread changes the map, so it alone may read it without the lock.
  std::mutex mutex_;
  std::condition_variable no_calls_;
  std::unordered_map<ServerCall*, std::unique_ptr<ServerCall>> calls_;
};

}  // namespace cistern::grpc_api
