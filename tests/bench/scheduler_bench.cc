// Times the scheduler's share of a step of 256 sequences: planning it and taking in its result.
#include <benchmark/benchmark.h>

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "scheduler/core/scheduler.h"

namespace cistern {
namespace {

constexpr int kNumRunning = 256;
constexpr int kPromptTokens = 128;
constexpr int kMaxModelLen = 512;

// Keeps so many requests waiting. Their lengths differ, so one ends and one starts in most steps.
class SteadyLoad {
 public:
  explicit SteadyLoad(int num_waiting) {
    for (int i = 0; i < kNumRunning + num_waiting; ++i) AddRequest();
    for (int i = 0; i < kMaxModelLen; ++i) Step();
  }

  // Returns how many sequences it advanced. The time includes standing in for clients and workers.
  size_t Step() {
    while (const StepPlan* plan = scheduler_.Plan()) Answer(*plan, results_.emplace_back());
    const std::vector<StepProgress> all_progress = scheduler_.Apply(results_.front()).value();
    if (const auto release = scheduler_.TakeRelease()) scheduler_.Acknowledge(*release);
    for (const StepProgress& progress : all_progress) {
      if (!progress.ending) continue;
      tasks_.erase(progress.choice.request);
      AddRequest();
    }
    results_.pop_front();
    return all_progress.size();
  }

 private:
  void AddRequest() {
    const int number = static_cast<int>((++last_request_).value());
    Task& task = tasks_[last_request_];
    task = {.prompt = std::vector<TokenId>(kPromptTokens, number),
            .sampling = sampling_,
            .max_tokens = 128 + number * 97 % 256};
    scheduler_.Add(last_request_, {&task, 1});
  }

  static void Answer(const StepPlan& plan, StepResult& result) {
    result.step = plan.step;
    for (const Chunk& chunk : plan.chunks) {
      result.chunks.push_back({.num_logprobs = chunk.sample ? 1 : 0});
      if (chunk.sample) result.logprobs.emplace_back();
    }
  }

  const std::shared_ptr<SamplingParams> sampling_ = std::make_shared<SamplingParams>();
  std::map<RequestId, Task> tasks_;
  RequestId last_request_;
  std::deque<StepResult> results_;
  Scheduler scheduler_{{.num_blocks = 2 * kNumRunning * BlocksFor(kMaxModelLen),
                        .max_model_len = kMaxModelLen,
                        .max_num_seqs = kNumRunning,
                        .max_num_batched_tokens = 2048},
                       Epoch(1),
                       {}};
};

void SchedulerStep(benchmark::State& state) {
  SteadyLoad load(static_cast<int>(state.range(0)));
  size_t num_sequences = 0;
  for ([[maybe_unused]] auto iteration : state) num_sequences += load.Step();
  state.counters["sequences"] = {static_cast<double>(num_sequences),
                                 benchmark::Counter::kAvgIterations};
}
BENCHMARK(SchedulerStep)
    ->ArgName("waiting")
    ->RangeMultiplier(10)
    ->Range(100, 10'000)
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace cistern

BENCHMARK_MAIN();
