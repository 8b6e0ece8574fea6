#include "scheduler/api/grpc/status_codec.h"

#include <utility>

namespace cistern::grpc_api {
namespace {

constexpr std::pair<ServerState, v1::ServerState> kStates[] = {
    {ServerState::kStarting, v1::SERVER_STATE_STARTING},
    {ServerState::kServing, v1::SERVER_STATE_SERVING},
    {ServerState::kRecovering, v1::SERVER_STATE_RECOVERING},
    {ServerState::kAsleep, v1::SERVER_STATE_ASLEEP},
    {ServerState::kDraining, v1::SERVER_STATE_DRAINING},
};

}  // namespace

v1::GetStatusResponse ToProto(const ServerStatus& status) {
  v1::GetStatusResponse message;
  for (const auto& [state, sent] : kStates) {
    if (state == status.state) message.set_state(sent);
  }
  message.set_epoch(status.epoch.value());
  message.set_steps(status.num_steps);
  message.mutable_requests()->set_running(status.num_requests_running);
  message.mutable_requests()->set_waiting(status.num_requests_waiting);
  v1::BlockCounts& blocks = *message.mutable_blocks();
  blocks.set_total(status.blocks.total());
  blocks.set_free(status.blocks.free);
  blocks.set_cached(status.blocks.cached);
  blocks.set_in_use(status.blocks.in_use);
  blocks.set_releasing(status.blocks.releasing);
  message.mutable_request_memory()->set_total(status.request_memory_total_bytes);
  message.mutable_request_memory()->set_used(status.request_memory_used_bytes);
  for (const WorkerState& worker : status.workers) {
    v1::WorkerStatus& row = *message.add_workers();
    row.set_rank(message.workers_size() - 1);
    row.set_pid(worker.pid);
    row.set_device(worker.device);
    row.set_sequences(worker.num_sequences);
    row.set_blocks_held(worker.num_blocks_held);
  }
  v1::GrammarStatus& grammars = *message.mutable_grammars();
  grammars.set_pid(status.grammars.pid);
  grammars.set_requests(status.grammars.num_requests);
  grammars.set_matchers(status.grammars.num_matchers);
  grammars.set_cached(status.grammars.num_cached);
  grammars.set_cached_bytes(status.grammars.cached_bytes);
  return message;
}

ServerStatus FromProto(const v1::GetStatusResponse& message) {
  ServerStatus status{.epoch = Epoch(message.epoch()),
                      .num_steps = message.steps(),
                      .num_requests_running = message.requests().running(),
                      .num_requests_waiting = message.requests().waiting(),
                      .blocks = {.free = message.blocks().free(),
                                 .cached = message.blocks().cached(),
                                 .in_use = message.blocks().in_use(),
                                 .releasing = message.blocks().releasing()},
                      .request_memory_total_bytes = message.request_memory().total(),
                      .request_memory_used_bytes = message.request_memory().used(),
                      .grammars = {.pid = message.grammars().pid(),
                                   .num_requests = message.grammars().requests(),
                                   .num_matchers = message.grammars().matchers(),
                                   .num_cached = message.grammars().cached(),
                                   .cached_bytes = message.grammars().cached_bytes()}};
  for (const auto& [state, sent] : kStates) {
    if (sent == message.state()) status.state = state;
  }
  for (const v1::WorkerStatus& row : message.workers()) {
    status.workers.push_back({.pid = row.pid(),
                              .device = row.device(),
                              .num_sequences = row.sequences(),
                              .num_blocks_held = row.blocks_held()});
  }
  return status;
}

}  // namespace cistern::grpc_api
