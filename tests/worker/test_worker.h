#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tests/support/temp_dir.h"
#include "tests/support/tiny_model.h"
#include "worker/runtime/worker.h"

namespace cistern {

inline constexpr Capacity kTestCapacity{.num_blocks = 32,
                                        .max_model_len = 96,
                                        .max_num_seqs = 3,
                                        .max_num_batched_tokens = 64,
                                        .num_threads = 2};

inline constexpr Capacity kMaskedCapacity = [] {
  Capacity capacity = kTestCapacity;
  capacity.takes_masks = true;
  return capacity;
}();

// Tokens that differ from one `variant` to the next.
std::vector<TokenId> Prompt(int length, int variant = 0);

// A greedy sequence's first chunk: all of the prompt from `position` on, then a sample.
Chunk FirstChunk(uint64_t sequence, std::vector<TokenId> prompt, const std::vector<int>& blocks,
                 int position = 0);

// Computes the token that was sampled last, and samples again.
Chunk NextChunk(uint64_t sequence, int position, const std::vector<int>& new_blocks = {});

// Makes the chunk score all of its prompt.
Chunk Scoring(Chunk chunk);

Chunk Masked(Chunk chunk);

// Null until a release has been acknowledged.
using Acknowledgement = std::shared_ptr<std::optional<absl::Status>>;

// A worker on the CPU, in its first epoch, and a scheduler's count of its steps.
class TestWorker {
 public:
  explicit TestWorker(const TestCheckpoint& checkpoint = MakeCheckpoint(),
                      const Capacity& capacity = kTestCapacity, int num_shards = 1);

  Worker* operator->() { return &worker_; }
  const std::filesystem::path& dir() const { return dir_.path(); }
  Epoch epoch() const { return epoch_; }

  void StartNextEpoch();
  StepPlan NextPlan(std::vector<Chunk> chunks);
  absl::StatusOr<StepResult> Step(std::vector<Chunk> chunks);
  Acknowledgement Release(uint64_t after_step, const std::vector<uint64_t>& sequences);

  // Runs `action` on the computing thread, in the middle of each step.
  void DuringSteps(std::function<void()> action) { during_steps_ = std::move(action); }

 private:
  TempDir dir_;
  Capacity capacity_;
  std::function<void()> during_steps_ = [] {};
  Worker worker_;
  Epoch epoch_;
  StepId last_step_;
};

}  // namespace cistern
