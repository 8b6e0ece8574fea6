#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "scheduler/core/scheduler.h"
#include "scheduler/engine/grammars/grammar_service.h"
#include "scheduler/engine/request/valid_request.h"
#include "scheduler/engine/telemetry/metrics.h"

namespace cistern {

// After a slow mask, steps stop waiting for that sequence's next ones. A late mask is not waited
// for at all.
struct MaskPatience {
  std::chrono::microseconds slow = std::chrono::milliseconds(20);
  std::chrono::microseconds late = std::chrono::milliseconds(100);
  std::chrono::microseconds per_mask{500};  // Added to both for each that is asked for at once.
};

// Keeps the scheduler supplied with masks from the grammar process. The process holds nothing that
// cannot be made again: when it is lost, each request is opened in a new one and told its tokens.
// Only the step loop may use it.
class MaskSupply {
 public:
  using Clock = std::chrono::steady_clock;

  // What it needs of the step loop.
  struct Loop {
    std::function<void(std::function<void()>)> post;  // From any thread.
    std::function<void(Clock::time_point)> wake_at;
    std::function<void(RequestId)> confirm;
    std::function<void(RequestId, const absl::Status&)> end;  // Calls Remove.
  };

  // Without a service, no request may be constrained.
  MaskSupply(GrammarService* service, MaskPatience patience, Scheduler& scheduler, Metrics& metrics,
             Loop loop)
      : service_(service),
        patience_(patience),
        scheduler_(scheduler),
        metrics_(metrics),
        loop_(std::move(loop)) {}

  void Start();

  // These do nothing for a request that is not constrained. It must stay alive until it is removed.
  void Add(RequestId id, const ValidRequest& request);
  void Remove(RequestId id);

  // Asks for the masks that follow the tokens which a step has sampled.
  void OnProgress(std::span<const StepProgress> all_progress);

  // The masks that the workers wait for, once they have all come or the rest are too late.
  std::optional<StepMasks> TakeMasks();

  GrammarState state() const;

 private:
  struct Choice {
    size_t num_tokens_told = 0;
    Clock::time_point slow_at;  // When its unanswered query will count as slow.
  };
  struct Request {
    const ValidRequest* valid = nullptr;
    std::vector<Choice> choices;  // Empty until it has opened in this process.
    bool has_opened = false;      // In any process.
    int num_losses = 0;           // Of the process, with no culprit, since its last mask.
  };

  void Open(RequestId id, Request& request);
  void Query(std::span<const ChoiceId> choices);
  void OnOpened(RequestId id, const absl::Status& status);
  void OnMasks(const std::vector<MaskAnswer>& answers);
  void OnLost(std::optional<RequestId> culprit, const absl::Status& cause);

  GrammarService* service_;
  MaskPatience patience_;
  Scheduler& scheduler_;
  Metrics& metrics_;
  Loop loop_;

  std::map<RequestId, Request> requests_;
  int num_last_queried_ = 0;
  std::pair<Epoch, StepId> awaited_step_;
  Clock::time_point late_at_;  // For that step.
};

}  // namespace cistern
