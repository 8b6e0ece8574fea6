#include "worker/service/step_stream.h"

#include <thread>
#include <utility>

#include "common/rpc/worker_codec.h"
#include "worker/service/handoff.h"

namespace cistern {
namespace {

namespace proto = worker::v1;

using Plans = Handoff<absl::StatusOr<StepPlan>>;
using Replies = Handoff<proto::StepResponse>;

// Nothing is reused: each chunk would keep room for the longest prompt that it ever carried.
std::optional<absl::StatusOr<StepPlan>> ReadPlan(StepStream& stream) {
  proto::StepRequest request;
  if (!stream.Read(&request)) return std::nullopt;
  StepPlan plan;
  RETURN_IF_ERROR(FromProto(request, plan));
  return plan;
}

absl::Status Compute(Worker& worker, Plans& plans, Replies& replies) {
  while (const std::optional<absl::StatusOr<StepPlan>> plan = plans.Take()) {
    RETURN_IF_ERROR(plan->status());
    proto::StepResponse reply;
    RETURN_IF_ERROR(worker.Step(**plan, [&](const StepResult& result) { ToProto(result, reply); }));
    replies.Put(std::move(reply));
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
    while (const std::optional<proto::StepResponse> reply = replies.Take()) stream.Write(*reply);
  });

  absl::Status status = Compute(worker, plans, replies);
  plans.Close();
  if (!status.ok()) {
    // The status cannot be sent until the read returns, which takes the scheduler's leaving.
    proto::StepResponse reply;
    reply.set_failure_code(static_cast<int>(status.code()));
    reply.set_failure(std::string(MessageOf(status)));
    replies.Put(std::move(reply));
  }
  replies.Close();
  return status;
}

}  // namespace cistern
