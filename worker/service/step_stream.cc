#include "worker/service/step_stream.h"

#include <pthread.h>

#include <thread>
#include <utility>

#include "common/rpc/worker_codec.h"
#include "worker/service/handoff.h"

namespace cistern {
namespace {

namespace proto = worker::v1;

using Plan = absl::StatusOr<StepPlan>;
using Reply = absl::StatusOr<StepResult>;

Plan Decode(const proto::StepRequest& request) {
  StepPlan plan;
  RETURN_IF_ERROR(FromProto(request, plan));
  return plan;
}

proto::StepResponse Encode(const Reply& reply) {
  proto::StepResponse response;
  if (reply.ok()) {
    ToProto(*reply, response);
  } else {
    response.set_failure_code(static_cast<int>(reply.status().code()));
    response.set_failure(std::string(MessageOf(reply.status())));
  }
  return response;
}

// Plans are not reused, as each chunk would keep the capacity of the longest prompt it ever
// carried.
void ReadPlans(StepStream& stream, Handoff<Plan>& plans) {
  for (proto::StepRequest request; stream.Read(&request);) {
    Plan plan = Decode(std::exchange(request, {}));
    plans.Put(plan);
  }
  plans.Close();
}

// When the calling thread is woken, it will wait for a free core rather than preempt its waker.
void NeverPreempt() {
  const sched_param no_priority{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);
}

void WriteReplies(StepStream& stream, Handoff<Reply>& replies) {
  NeverPreempt();  // It is woken between two steps, when the device has nothing to do.
  proto::StepResponse response;
  while (replies.Take([&](const Reply& reply) { response = Encode(reply); })) {
    stream.Write(std::exchange(response, {}));
  }
}

absl::Status Compute(Worker& worker, Handoff<Plan>& plans, Handoff<Reply>& replies) {
  Plan plan;
  Reply reply = worker.MakeResultBuffer();
  while (plans.Take([&](Plan& next) { std::swap(plan, next); })) {
    RETURN_IF_ERROR(plan.status());
    RETURN_IF_ERROR(worker.Step(*plan, [&](const StepResult& result) { reply = result; }));
    replies.Put(reply);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunSteps(Worker& worker, StepStream& stream) {
  Handoff<Plan> plans;
  Handoff<Reply> replies(worker.MakeResultBuffer());
  const std::jthread reader([&] { ReadPlans(stream, plans); });
  const std::jthread writer([&] { WriteReplies(stream, replies); });

  absl::Status status = Compute(worker, plans, replies);
  plans.Close();
  // The status cannot be sent until the read returns, which happens only when the scheduler leaves.
  if (!status.ok()) {
    Reply failure = status;
    replies.Put(failure);
  }
  replies.Close();
  return status;
}

}  // namespace cistern
