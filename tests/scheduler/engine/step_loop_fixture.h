// The engine against workers that answer only when the test says so, which reaches the orderings
// that a real worker passes through too quickly to hit.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <future>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "scheduler/engine/request/validator.h"
#include "scheduler/engine/step_loop.h"
#include "tests/scheduler/engine/byte_model.h"
#include "tests/scheduler/engine/read_events.h"
#include "tests/support/status_matchers.h"

namespace cistern {

// Records what it is sent. The test reads that only while the loop is settled.
struct ScriptedWorkers final : WorkerGroup {
  void BeginEpoch(Reply<Epoch> begun, Reply<StepResult> result) override {
    on_begun = std::move(begun);
    on_result = std::move(result);
  }
  void EndEpoch(const absl::Status& cause) override {
    causes.push_back(cause);
    steps.clear();
    sleep = wake = nullptr;
  }
  void Step(const StepPlan& plan) override { steps.push_back(plan); }
  void SendMasks(const StepMasks& sent) override { masks.push_back(sent); }
  void FinishAndRelease(const Release& release, Done done) override {
    releases.emplace_back(release, std::move(done));
  }
  void GetState(Reply<std::vector<WorkerState>> reply) override {
    reply(std::vector<WorkerState>());
  }
  void Sleep(Reply<int64_t> reply) override { sleep = std::move(reply); }
  void Wake(Reply<int64_t> reply) override { wake = std::move(reply); }

  Reply<Epoch> on_begun;
  Reply<StepResult> on_result;
  std::vector<absl::Status> causes;
  std::deque<StepPlan> steps;
  std::vector<StepMasks> masks;
  std::deque<std::pair<Release, Done>> releases;
  Reply<int64_t> sleep;
  Reply<int64_t> wake;
};

// Likewise.
struct ScriptedGrammars final : GrammarService {
  void Begin(Listener next) override { listener = std::move(next); }
  void Open(GrammarOpening call) override {
    opening.push_back(call.request);
    open.insert(call.request);
    num_reopened += call.was_open ? 1 : 0;
  }
  void Query(std::vector<MaskQuery> more) override {
    queries.insert(queries.end(), more.begin(), more.end());
  }
  void Close(RequestId request) override { open.erase(request); }
  GrammarState state() const override { return {.cached_bytes = 1840}; }

  int num_reopened = 0;
  Listener listener;
  std::vector<RequestId> opening;
  std::set<RequestId> open;
  std::vector<MaskQuery> queries;
};

class StepLoopTest : public testing::Test {
 protected:
  explicit StepLoopTest(DeviceKind device = DeviceKind::kCpu, ServingLimits limits = {})
      : plan_{.capacity = {.num_blocks = 16,
                           .max_model_len = 256,
                           .max_num_seqs = 2,
                           .max_num_batched_tokens = 64,
                           .device = device},
              .limits = limits} {
    loop_.Start();
    BringWorkersUp();
  }

  void BringWorkersUp() {
    Settle();
    std::exchange(workers_.on_begun, nullptr)(++epoch_);
    Settle();
  }

  void Crash() {
    workers_.on_result(absl::UnavailableError("gone"));
    Settle();
  }

  // From a caller that stays to the end.
  void Sleep(Engine::Reply<int64_t> reply) { holds_.push_back(loop_.BeginSleep(std::move(reply))); }

  void FallAsleep(int64_t bytes) {
    Sleep([](const absl::StatusOr<int64_t>&) {});
    Settle();
    std::exchange(workers_.sleep, nullptr)(bytes);
    Settle();
  }

  // Returns once the loop has handled every event so far.
  ServerStatus Settle() {
    const auto status = std::make_shared<std::promise<ServerStatus>>();
    std::future<ServerStatus> settled = status->get_future();
    loop_.GetStatus([status](const absl::StatusOr<ServerStatus>& reply) {
      status->set_value(reply.value_or(ServerStatus()));
    });
    return settled.get();
  }

  absl::StatusOr<Generation> Submit(RequestDraft draft) {
    absl::StatusOr<Generation> generation =
        loop_.Enqueue(*validator_.Validate(std::move(draft)), ReplySize(), [] {});
    Settle();
    return generation;
  }

  // Answers a step for each byte, which every sequence in it samples.
  void Sample(std::string_view text) {
    for (const char byte : text) {
      ASSERT_THAT(workers_.steps.size(), testing::AnyOf(1, 2));
      StepResult result{.step = workers_.steps.front().step};
      result.chunks.assign(workers_.steps.front().chunks.size(), {.num_logprobs = 1});
      result.logprobs.assign(result.chunks.size(), {.token = static_cast<unsigned char>(byte)});
      workers_.steps.pop_front();
      workers_.on_result(result);
      Settle();
    }
  }

  void AcknowledgeAll() {
    for (const auto& [release, done] : std::exchange(workers_.releases, {})) done(absl::OkStatus());
    Settle();
  }

  static std::string ReadAll(Generation& generation) {
    std::string text;
    while (const std::optional<Delta> delta = generation.Next()) {
      text += ReadEvents(generation.reader(delta->choice), *delta).text;
    }
    return text;
  }

  const ServedModel model_ = ByteModel();
  const MemoryPlan plan_;
  const Validator validator_{model_, plan_.capacity, plan_.limits};
  Log log_{LogFormat::kText};
  Metrics metrics_{{}, plan_, log_};
  RequestMemory memory_{plan_.limits};
  ScriptedWorkers workers_;
  ScriptedGrammars grammars_;
  std::optional<int64_t> headroom_bytes_;
  absl::Status failure_;
  Epoch epoch_;
  StepLoop loop_{{.capacity = plan_.capacity,
                  .max_queued_requests = 2,
                  .grammars = &grammars_,
                  .mask_patience = {.slow = std::chrono::hours(1), .late = {}},
                  .read_headroom_bytes = [this] { return headroom_bytes_; },
                  .on_failure = [this](absl::Status cause) { failure_ = std::move(cause); }},
                 workers_,
                 memory_,
                 metrics_};
  std::vector<Engine::Hold> holds_;
};

}  // namespace cistern
