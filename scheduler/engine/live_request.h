#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "scheduler/core/scheduler.h"
#include "scheduler/engine/request/request_state.h"
#include "scheduler/engine/telemetry/metrics.h"

namespace cistern {

// The step loop's side of an accepted request: it turns the scheduler's progress into output,
// stop strings, pauses and metrics. Only the step loop may use it.
class LiveRequest {
 public:
  using Clock = std::chrono::steady_clock;

  // Adds the request's sequences to the scheduler.
  LiveRequest(RequestId id, std::shared_ptr<RequestState> state, Clock::time_point accepted_at,
              Scheduler& scheduler, Metrics& metrics);

  const ValidRequest& request() const { return state_->request(); }
  bool started() const { return started_; }
  bool finished() const { return num_unfinished_ == 0; }

  // Its grammar has been compiled, so it can no longer be refused.
  void Confirm() { state_->Confirm(); }

  void OnStarted(const Started& started, Clock::time_point now);
  void OnProgress(const StepProgress& progress, Clock::time_point now);

  // The reader of a stream has caught up with this choice.
  void Resume(int index);

  // Whether a choice has used up its allowance of tokens, and is paused until TryGrow succeeds.
  bool needs_memory() const { return needs_memory_; }
  bool TryGrow();

  // Finishes, as aborted, each choice that has not finished yet.
  void Abort();

  // Removes its remaining sequences from the scheduler, and tells the client and the log.
  void End(const absl::Status& ending);

 private:
  struct Choice {
    std::optional<ChoiceReader> stop_finder;
    int num_generated_tokens = 0;
    Clock::time_point last_token_at;
    bool finished = false;
    bool ahead_of_reader = false;
  };

  bool IsAtAllowance(int index) const;
  void UpdatePause(int index);
  void ReserveTokens();
  void CountToken(Choice& choice, Clock::time_point now);
  Finish FinishChoice(int index, FinishReason reason);

  RequestId id_;
  std::shared_ptr<RequestState> state_;
  Clock::time_point accepted_at_;
  Scheduler& scheduler_;
  Metrics& metrics_;

  std::vector<Choice> choices_;
  std::vector<int> num_cached_tokens_;  // By prompt.
  int num_unfinished_;
  bool started_ = false;
  bool needs_memory_ = false;
  RequestSummary summary_;
};

}  // namespace cistern
