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
  BatchPlan plan;
  size_t input_bytes = 0;
  size_t output_bytes = 0;
};

// Writes the step to the start of `inputs.host`, with pointers that are right once that is copied.
StagedStep Stage(const StepViews& step, const StepShape& shape, const CutRules& cut_rules,
                 const Mirror& inputs, const Mirror& outputs);

// Moves the results to where `step` wants them, once the outputs have been copied back.
void Unstage(const StagedStep& staged, const Mirror& outputs, const StepViews& step);

}  // namespace cistern::cuda
