#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "common/capacity.h"
#include "common/step.h"
#include "tests/simulation/fake_model.h"

namespace cistern::simulation {

// Runs the fake model on paged memory, and throws a Violation at any breach of the protocol. It
// shares no code with the real worker.
class FakeWorker {
 public:
  FakeWorker(const Capacity& capacity, Epoch epoch);

  // Returns nothing if the step crashes it.
  std::optional<StepResult> Run(const StepPlan& plan, std::span<const TokenMask> masks);

  // Returns false, having done nothing, until the release's step has run. One from another epoch
  // is answered and ignored.
  bool TryRelease(const Release& release);

  bool holds_nothing() const { return slots_.empty(); }

 private:
  struct Slot {
    SequenceStart start;  // Its tokens grow as they are sampled.
    std::vector<BlockId> blocks;
    int num_computed_tokens = 0;
  };

  Slot& SlotFor(const Chunk& chunk);
  ChunkResult Compute(const Chunk& chunk, Slot& slot, const TokenMask& mask,
                      std::vector<TokenLogprob>& logprobs);

  Capacity capacity_;
  Epoch epoch_;
  std::vector<Fingerprint> kv_;
  std::vector<int> num_holders_;
  std::map<SequenceId, Slot> slots_;
  SequenceId last_started_;
  StepId last_step_;
};

}  // namespace cistern::simulation
