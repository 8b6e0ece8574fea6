#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <vector>

#include "scheduler/core/scheduler.h"
#include "tests/simulation/fake_model.h"

namespace cistern::simulation {

// Draws with plain arithmetic, so that a seed replays on any standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : bits_(seed) {}

  int Between(int low, int high) { return low + static_cast<int>(bits_() % (high - low + 1)); }
  bool OneIn(int count) { return Between(1, count) == 1; }

 private:
  std::mt19937_64 bits_;
};

// Sends random requests, cancels and pauses them, and checks every logprob and ending against the
// fake model run on that sequence alone.
class Clients {
 public:
  Clients(Scheduler& scheduler, const Capacity& capacity, Dice& dice);

  void SendRequest();
  void CancelSome();
  void TogglePause();
  void ResumeAll();

  // Stands in for the grammar process: each mask that is wanted comes now with this chance.
  void GiveMasks(int one_in);
  bool AnyLacksMask() const;

  void Check(const StepProgress& progress);

  // Fails the request of a sequence that the scheduler blames for crashes, as the engine does.
  void Convict(ChoiceId id);

  int num_live() const { return static_cast<int>(live_.size()); }
  bool AnyCanRun() const;
  int64_t num_completed() const { return num_completed_; }

 private:
  struct Choice {
    const Task* task;
    int index;  // Within the task.
    int next_score_position;
    Fingerprint prefix;  // Of the prompt and all that has been generated.
    int num_generated = 0;
    bool paused = false;
  };

  Task RandomTask();
  std::map<ChoiceId, Choice>::iterator RandomChoice();
  static void CheckScores(const StepProgress& progress, Choice& choice);
  void FinishRequest(RequestId request);
  void Forget(ChoiceId id);

  Scheduler& scheduler_;
  Capacity capacity_;
  Dice& dice_;
  std::vector<TokenId> common_text_;
  RequestId last_request_;
  std::map<RequestId, std::vector<Task>> tasks_;
  std::map<ChoiceId, Choice> live_;
  int64_t num_completed_ = 0;
};

}  // namespace cistern::simulation
