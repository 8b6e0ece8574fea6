#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "common/model/memory/cuda_needs.h"
#include "kernels/cuda/calls.h"
#include "kernels/cuda/ranks/nccl_communicator.h"
#include "kernels/cuda/staging.h"

namespace cistern::cuda {

// Takes steps to the GPU and back: one upload, the ops or their graph, one download and one wait.
// A step with masks draws its masked rows after its ops. Not thread-safe.
class StepQueue {
 public:
  // Queues a step's ops on stream(), and returns the first error among them.
  using Launch = absl::FunctionRef<absl::Status(const StagedStep&)>;

  static absl::StatusOr<StepQueue> Open(const ModelSpec& spec, const Capacity& capacity,
                                        std::span<std::byte> scratch);

  cudaStream_t stream() const { return stream_.get(); }

  // Free for other uses between steps.
  std::span<std::byte> pinned() const { return pinned_bytes_; }

  // Masks go through pinned memory of their own to the workspace, which no op uses for sampling.
  const Mirror& masks() const { return masks_; }

  // With other ranks, only the collectives can wait safely. They must outlive the queue's use.
  void WaitThrough(Collectives* collectives) { collectives_ = collectives; }

  // Call it before the first step.
  void CutContextsBy(const CutRules& rules) { cut_rules_ = rules; }

  void DestroyGraphs() { decode_graphs_.clear(); }

  // Runs a step of nothing but padding in every shape.
  absl::Status Rehearse(Launch launch);

  // Records a graph for each shape of decode step, if the plan uses graphs. Call Rehearse first.
  absl::Status RecordGraphs(Launch launch);

  // Calls `draw_masked` only if the step has masks, while the GPU runs its ops.
  absl::Status Run(const StepViews& step, Launch launch, Launch draw_masked);

 private:
  using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
  using Pinned = Owned<void*, cudaFreeHost>;

  absl::Status RunPadding(const StepShape& shape, Launch launch);
  absl::StatusOr<StagedStep> Begin(const StepViews& step, const StepShape& shape, Launch launch);
  absl::Status Finish(const StepViews& step, const StagedStep& staged);
  std::vector<StepShape> AllShapes() const;

  Capacity capacity_;
  CutRules cut_rules_;
  Stream stream_;
  Collectives* collectives_ = nullptr;
  Pinned pinned_;
  std::span<std::byte> pinned_bytes_;
  Mirror inputs_;
  Mirror outputs_;
  Mirror masks_;
  std::map<int, Graph> decode_graphs_;  // By padded rows.
};

}  // namespace cistern::cuda
