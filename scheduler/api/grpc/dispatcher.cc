#include "scheduler/api/grpc/dispatcher.h"

#include <chrono>
#include <utility>
#include <vector>

#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/api/grpc/methods.h"
#include "scheduler/engine/field_error.h"

namespace cistern::grpc_api {
namespace {

constexpr auto kTick = std::chrono::milliseconds(100);
constexpr auto kReadCheck = std::chrono::milliseconds(2);

// The gate is checked when no event is waiting, so that it knows of every call whose bytes it sees,
// but never more than this late.
constexpr auto kMaxCheckDelay = std::chrono::milliseconds(10);

gpr_timespec ToDeadline(Clock::time_point time) {
  return gpr_time_from_nanos(std::chrono::nanoseconds(time - Clock::now()).count(), GPR_TIMESPAN);
}

}  // namespace

Dispatcher::Dispatcher(const Services& services, const AccessPolicy& access,
                       const Listener& listener, grpc::AsyncGenericService& service,
                       grpc::ServerCompletionQueue& queue)
    : services_(services),
      access_(access),
      listener_(listener),
      service_(service),
      queue_(queue),
      gate_(services.memory.bodies(), services.limits),
      shared_{.inbox = std::make_shared<Inbox>([this] {
                inbox_alarm_.Set(&queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), &inbox_alarm_);
              }),
              .gate = gate_,
              .metrics = services.metrics,
              .stall_timeout = services.limits.stall_timeout},
      next_(std::make_unique<ServerCall>(shared_, service, queue)) {
  std::vector<Method> methods;
  AddInferenceMethods(services, methods);
  AddAdminMethods(services, methods);
  AddHealthMethods(services, methods);
  AddReflectionMethods(methods);
  for (const Method& method : methods) methods_.emplace(method.path, method);
}

void Dispatcher::Run() {
  Clock::time_point checked = Clock::now();
  Clock::time_point ticked = checked;
  while (next_ || !calls_.empty()) {
    const Clock::time_point due = gate_.reading() ? checked + kReadCheck : ticked + kTick;
    void* tag = nullptr;
    bool ok = false;
    const bool idle =
        queue_.AsyncNext(&tag, &ok, ToDeadline(due)) != grpc::CompletionQueue::GOT_EVENT;
    if (!idle) Dispatch(tag, ok);

    const Clock::time_point now = Clock::now();
    if (idle || now > checked + kMaxCheckDelay) {
      gate_.Check(now);
      checked = now;
    }
    if (now >= ticked + kTick) {
      for (const auto& [call, owner] : calls_) call->OnTick(now);
      ticked = now;
    }
  }
}

void Dispatcher::WaitForCalls(Clock::duration timeout) {
  std::unique_lock lock(mutex_);
  no_calls_.wait_for(lock, timeout, [this] { return calls_.empty(); });
}

void Dispatcher::Dispatch(void* tag, bool ok) {
  if (tag == &inbox_alarm_) {
    for (const Inbox::Work& work : shared_.inbox->Take()) work();
    return;
  }
  const auto [call, event] = *static_cast<ServerCall::Tag*>(tag);
  if (event == ServerCall::Event::kArrived) {
    OnArrival(ok);
    return;
  }
  call->OnEvent(event, ok);
  if (call->done()) Remove(*call);
}

void Dispatcher::OnArrival(bool ok) {
  if (!ok) {
    next_.reset();
    return;
  }
  ServerCall& call = *next_;
  {
    const std::scoped_lock lock(mutex_);
    calls_.emplace(&call, std::move(next_));
  }
  next_ = std::make_unique<ServerCall>(shared_, service_, queue_);
  if (const absl::Status refusal = Admit(call); !refusal.ok()) call.Finish(refusal);
}

absl::Status Dispatcher::Admit(ServerCall& call) {
  std::shared_ptr<const Descriptor> socket = listener_.Find(call.peer());
  if (!socket) return absl::UnavailableError("the connection has closed");
  gate_.NoteCall(socket.get());
  const auto found = methods_.find(call.path());
  if (found == methods_.end()) return absl::UnimplementedError("there is no such method");
  const Method& method = found->second;
  RETURN_IF_ERROR(call.CheckMetadata());

  const absl::StatusOr<KeyId> key = TakePlace(call, method);
  if (key.ok()) {
    call.Serve(method, *key, std::move(socket));
  } else if (method.lane == Lane::kInference) {
    services_.metrics.CountRejection(key.status());
  }
  return key.status();
}

absl::StatusOr<KeyId> Dispatcher::TakePlace(const ServerCall& call, const Method& method) {
  ASSIGN_OR_RETURN(const KeyId key, access_.Check(method.privilege, call.authorization()));
  const bool inference = method.lane == Lane::kInference;
  if (inference && refusing_) return ShuttingDown();
  const int limit = inference ? services_.limits.max_grpc_calls : MaxControlCalls(services_.limits);
  if (NumCallsIn(method.lane) >= limit) {
    return absl::ResourceExhaustedError(fmt::format("the server has its limit of {} calls", limit));
  }
  ++NumCallsIn(method.lane);
  return key;
}

void Dispatcher::Remove(ServerCall& call) {
  if (call.served()) --NumCallsIn(call.lane());
  const std::scoped_lock lock(mutex_);
  calls_.erase(&call);
  if (calls_.empty()) no_calls_.notify_all();
}

void Dispatcher::Drain() {
  shared_.inbox->Close();
  shared_.inbox->Take();
  queue_.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) {
  }
}

}  // namespace cistern::grpc_api
