#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "common/capacity.h"
#include "common/model/memory/worker_memory.h"
#include "common/model/weight_digest.h"
#include "common/status.h"
#include "worker/runtime/device.h"
#include "worker/runtime/sequence_accounting.h"
#include "worker/runtime/step_runner.h"

namespace cistern {

// One rank's part of a model in memory, with room for any step within the capacity.
struct LoadedModel {
  std::filesystem::path dir;
  Capacity capacity;
  int rank = 0;
  int64_t releasable_bytes = 0;
  WeightDigest digest;

  // These two outlive the members below, which point into them.
  std::unique_ptr<Arena> arena;
  std::unique_ptr<Arena> accounting_memory;

  std::unique_ptr<Backend> backend;
  SequenceAccounting accounting;
  StepRunner runner;
};

// The parts of an arena that a decoder computes in.
DecoderBuffers BuffersIn(std::span<std::byte> arena, const ArenaLayout& layout,
                         const Capacity& capacity);

// Takes all the memory that WorkerMemoryFor() counts, and reads the rank's weights. On
// failure it keeps none, and the error is one line that names the cause.
absl::StatusOr<std::unique_ptr<LoadedModel>> LoadModel(const std::filesystem::path& dir,
                                                       const Capacity& capacity, int rank,
                                                       const Device& device);

}  // namespace cistern
