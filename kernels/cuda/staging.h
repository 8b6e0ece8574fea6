// Gathers all of a step's inputs in one pinned buffer, so that they go to the GPU in one copy.
#pragma once

#include <cstddef>
#include <span>

#include "common/capacity.h"
#include "kernels/cuda/attention/context_cuts.h"
#include "kernels/views.h"

namespace cistern::cuda {

// The smallest of a few fixed lengths that is at least `rows`. Lists are padded to these, so that
// every matmul's shape can be prepared at start-up and every decode step has a graph.
int PaddedRows(int rows, const Capacity& capacity);

// The padded lengths of a step's lists.
struct StepShape {
  int rows = 0;
  int scored = 0;
  int sampled = 0;

  // Each sequence has one row, which is sampled. Every address and length that the ops see then
  // depends on `rows` alone.
  bool decodes = false;
};

StepShape ShapeOf(const StepViews& step, const Capacity& capacity);

// A range of device memory, and a pinned host copy of the same size.
struct Mirror {
  std::span<std::byte> host;
  std::byte* device = nullptr;
};

struct StagedStep {
  StepViews views;  // In device memory, except for the batch.
  StepShape shape;
  BatchPlan plan;
  std::span<const SampleRow> host_sample_requests;  // The pinned copy of those in `views`.
  size_t input_bytes = 0;
  size_t output_bytes = 0;
};

// Writes the step to the start of `inputs.host`, with pointers that are right once that is copied.
// Masked sample requests are written as padding, so the ops leave them for StageMaskedDraws.
StagedStep Stage(const StepViews& step, const StepShape& shape, const CutRules& cut_rules,
                 const Mirror& inputs, const Mirror& outputs);

// Lists in device memory, with an entry for each of some consecutive sample requests.
struct MaskedDraws {
  const SampleRow* rows = nullptr;         // Those that are not masked are padding.
  const uint32_t* const* masks = nullptr;  // A null one allows every token.
  size_t bytes = 0;
};

// Waits for the step's masks, and writes requests [first, first + count) to the start of
// `room.host`. That takes at most CudaMaskedRowBytes() for each. `count` is at most CudaDrawRows().
MaskedDraws StageMaskedDraws(const StepViews& step, const StagedStep& staged, int first, int count,
                             int vocab_size, const Mirror& room);

// Moves the results to where `step` wants them, once the outputs have been copied back.
void Unstage(const StagedStep& staged, const Mirror& outputs, const StepViews& step);

}  // namespace cistern::cuda
