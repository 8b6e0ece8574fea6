#include "worker/service/step_stream.h"

#include <pthread.h>

#include <algorithm>
#include <deque>
#include <thread>
#include <utility>

#include "common/rpc/worker_codec.h"
#include "worker/service/handoff.h"

namespace cistern {
namespace {

namespace proto = worker::v1;

using Plan = absl::StatusOr<StepPlan>;
using Reply = absl::StatusOr<StepResult>;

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

// Passes on a stream's plans and masks. Passing a plan waits until the one before it has begun, and
// no masks can be read meanwhile. So it refuses a plan that would have to wait for those masks.
class RequestReader {
 public:
  RequestReader(Worker& worker, Handoff<Plan>& plans) : worker_(worker), plans_(plans) {}

  void ReadAll(StepStream& stream) {
    for (proto::StepRequest request; stream.Read(&request);) {
      const absl::Status status = request.has_masks() ? PassMasks(request) : PassPlan(request);
      if (status.ok()) continue;
      EndMasks(status);
      Plan failure = status;
      plans_.Put(failure);
    }
    EndMasks(absl::CancelledError("the stream ended before its masks"));
    plans_.Close();
  }

 private:
  // Plans are not reused, as each chunk would keep the capacity of the longest prompt it ever
  // carried.
  absl::Status PassPlan(proto::StepRequest& request) {
    Plan plan = StepPlan();
    RETURN_IF_ERROR(FromProto(std::exchange(request, {}), *plan));
    if (!owed_.empty() && num_plans_ - owed_.front().plan_number >= kMaxStepsUnderWay) {
      return Invalid("step {} came before the masks of step {}", plan->step.value(),
                     owed_.front().step.value());
    }
    if (std::ranges::any_of(plan->chunks, &Chunk::masked)) {
      owed_.push_back({plan->epoch, plan->step, num_plans_});
    }
    ++num_plans_;
    plans_.Put(plan);
    return absl::OkStatus();
  }

  absl::Status PassMasks(proto::StepRequest& request) {
    StepMasks masks;
    RETURN_IF_ERROR(FromProto(std::exchange(request, {}).masks(), masks));
    if (owed_.empty() || masks.step != owed_.front().step) {
      return Invalid("masks came for step {}, which is not the next to need any",
                     masks.step.value());
    }
    RETURN_IF_ERROR(worker_.PutMasks(std::move(masks)));
    owed_.pop_front();
    return absl::OkStatus();
  }

  void EndMasks(const absl::Status& cause) {
    for (const Owed& owed : owed_) worker_.EndMasks(owed.epoch, cause);
  }

  struct Owed {
    Epoch epoch;
    StepId step;
    int64_t plan_number = 0;
  };

  Worker& worker_;
  Handoff<Plan>& plans_;
  int64_t num_plans_ = 0;
  std::deque<Owed> owed_;  // The steps that have been passed on without their masks.
};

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
  const std::jthread reader([&] { RequestReader(worker, plans).ReadAll(stream); });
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
