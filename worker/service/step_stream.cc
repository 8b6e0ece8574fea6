#include "worker/service/step_stream.h"

#include <pthread.h>

#include <thread>
#include <utility>

#include "common/rpc/worker_codec.h"
#include "worker/service/handoff.h"

namespace cistern {
namespace {

namespace proto = worker::v1;

using Plans = Handoff<absl::StatusOr<StepPlan>>;
using Replies = Handoff<absl::StatusOr<StepResult>>;

// Nothing is reused: each chunk would keep room for the longest prompt that it ever carried.
std::optional<absl::StatusOr<StepPlan>> ReadPlan(StepStream& stream) {
  proto::StepRequest request;
  if (!stream.Read(&request)) return std::nullopt;
  StepPlan plan;
  RETURN_IF_ERROR(FromProto(request, plan));
  return plan;
}

std::optional<proto::StepResponse> TakeReply(Replies& replies) {
  const std::optional<absl::StatusOr<StepResult>> result = replies.Take();
  if (!result) return std::nullopt;
  proto::StepResponse reply;
  if (result->ok()) {
    ToProto(**result, reply);
  } else {
    reply.set_failure_code(static_cast<int>(result->status().code()));
    reply.set_failure(std::string(MessageOf(result->status())));
  }
  return reply;
}

// The calling thread will wait for a core when it is woken, rather than take its waker's.
void NeverPreempt() {
  const sched_param no_priority{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);
}

absl::Status Compute(Worker& worker, Plans& plans, Replies& replies) {
  while (const std::optional<absl::StatusOr<StepPlan>> plan = plans.Take()) {
    RETURN_IF_ERROR(plan->status());
    StepResult copy;
    RETURN_IF_ERROR(worker.Step(**plan, [&](const StepResult& result) { copy = result; }));
    replies.Put(std::move(copy));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunSteps(Worker& worker, StepStream& stream) {
  Plans plans;
  Replies replies;
  const std::jthread reader([&] {
    while (auto plan = ReadPlan(stream)) plans.Put(*std::move(plan));
    plans.Close();
  });
  const std::jthread writer([&] {
    NeverPreempt();  // It is woken between two steps, when the device has nothing to do.
    while (const auto reply = TakeReply(replies)) stream.Write(*reply);
  });

  absl::Status status = Compute(worker, plans, replies);
  plans.Close();
  // The status cannot be sent until the read returns, which takes the scheduler's leaving.
  if (!status.ok()) replies.Put(status);
  replies.Close();
  return status;
}

}  // namespace cistern
