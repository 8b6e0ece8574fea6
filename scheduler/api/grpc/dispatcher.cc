#include "scheduler/api/grpc/dispatcher.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <utility>
#include <vector>

#include "common/field_error.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/api/grpc/services/methods.h"
#include "scheduler/api/shortage.h"

namespace cistern::grpc_api {
namespace {

constexpr auto kTick = std::chrono::milliseconds(100);

// How many new calls may be using the slots of calls that have not finished ending.
constexpr int kMaxEarlySlots = 4;

gpr_timespec ToDeadline(Clock::time_point time) {
  return gpr_time_from_nanos(std::chrono::nanoseconds(time - Clock::now()).count(), GPR_TIMESPAN);
}

}  // namespace

Dispatcher::Dispatcher(const Services& services, const Security& security, Relay& relay,
                       grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue)
    : services_(services),
      security_(security),
      relay_(relay),
      service_(service),
      queue_(queue),
      shared_{{.inbox = std::make_shared<Inbox>([this] {
                 inbox_alarm_.Set(&queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), &inbox_alarm_);
               }),
               .bodies = services.memory.bodies(),
               .limits = services.limits,
               .clock = relay.clock()},
              services.metrics},
      next_(std::make_unique<ServerCall>(shared_, service, queue)) {
  std::vector<Method> methods;
  AddInferenceMethods(services, methods);
  AddAdminMethods(services, methods);
  AddHealthMethods(services, methods);
  AddReflectionMethods(methods);
  for (const Method& method : methods) methods_.emplace(method.path, method);
}

void Dispatcher::Run() {
  Clock::time_point next_tick = Clock::now() + kTick;
  while (next_ || !calls_.empty()) {
    void* tag = nullptr;
    bool ok = false;
    const auto outcome = queue_.AsyncNext(&tag, &ok, ToDeadline(next_tick));
    const std::scoped_lock lock(relay_.mutex());
    if (outcome == grpc::CompletionQueue::GOT_EVENT) Dispatch(tag, ok);
    if (Clock::now() >= next_tick) {
      Tick(relay_.clock().Now());
      next_tick = Clock::now() + kTick;
    }
  }
}

void Dispatcher::Tick(Clock::time_point now) {
  const bool crowded = num_inference_calls_ >= services_.limits.max_grpc_calls ||
                       OthersNeedMemory(services_, refusing_);
  relay_.set_crowded(crowded);
  for (const auto& [call, owner] : calls_) call->OnTick(now, crowded);
}

void Dispatcher::WaitForCalls(Clock::duration timeout) {
  std::unique_lock lock(relay_.mutex());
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
  calls_.emplace(&call, std::move(next_));
  next_ = std::make_unique<ServerCall>(shared_, service_, queue_);
  if (const absl::Status refusal = Admit(call); !refusal.ok()) call.Finish(refusal);
}

absl::Status Dispatcher::Admit(ServerCall& call) {
  const StreamTag tag = call.stream_tag().value_or(StreamTag());
  RelayConnection* const connection = relay_.Find(tag.connection);
  std::shared_ptr<Upload> upload =
      connection != nullptr ? connection->filter().FindUnadmitted(tag.stream) : nullptr;
  if (!upload || upload->cancelled) return absl::CancelledError("the client has left");
  const auto found = methods_.find(call.path());
  if (found == methods_.end()) return absl::UnimplementedError("there is no such method");
  const Method& method = found->second;
  RETURN_IF_ERROR(call.CheckMetadata());

  Caller caller = call.caller();
  if (security_.uses_tls()) caller.host = {};
  caller.certificate = connection->certificate();
  caller.connection = &connection->tcp();
  const absl::StatusOr<KeyId> key = security_.access.Check(method.privilege, caller);
  absl::Status admission = key.ok() ? FindSlot(method.kind, *upload) : key.status();
  if (admission.ok()) {
    connection->filter().Admit(tag.stream);
    CountSlots(method.kind, call.NumSlots(*upload));
    call.Serve(method, *key, std::move(upload));
  } else if (method.kind == CallKind::kInference) {
    services_.metrics.CountRejection(admission);
  }
  return admission;
}

absl::Status Dispatcher::FindSlot(CallKind kind, const Upload& upload) {
  const bool inference = kind == CallKind::kInference;
  if (inference && refusing_) return ShuttingDown();
  const int limit = inference ? services_.limits.max_grpc_calls : MaxControlCalls(services_.limits);
  const Clock::time_point now = relay_.clock().Now();
  const auto gives_way = [&](const auto& entry) {
    ServerCall& other = *entry.second;
    return other.served() && other.kind() == kind && other.GiveWayTo(upload, now);
  };
  const int count =
      NumCallsIn(kind) + (inference ? CallsForOverdrafts(relay_.num_overdrafts()) : 0);
  if (count >= limit &&
      (count >= limit + kMaxEarlySlots || std::ranges::none_of(calls_, gives_way))) {
    return absl::ResourceExhaustedError(fmt::format("the server has its limit of {} calls", limit));
  }
  return absl::OkStatus();
}

void Dispatcher::CountSlots(CallKind kind, int change) {
  NumCallsIn(kind) += change;
  relay_.set_num_free_slots(std::max(0, services_.limits.max_grpc_calls - num_inference_calls_));
}

void Dispatcher::Remove(ServerCall& call) {
  if (call.served()) CountSlots(call.kind(), -call.NumSlots(call.upload()));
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
