#include "kernels/cuda/step_queue.h"

namespace cistern::cuda {

absl::StatusOr<StepQueue> StepQueue::Open(const ModelSpec& spec, const Capacity& capacity,
                                          std::span<std::byte> scratch) {
  const CudaScratchLayout layout = LayOutCudaScratch(spec, capacity);
  StepQueue queue;
  queue.capacity_ = capacity;
  ASSIGN_OR_RETURN(queue.stream_, Create<Stream>("making a stream", cudaStreamCreateWithFlags,
                                                 cudaStreamNonBlocking));
  const size_t pinned_bytes = CudaPinnedBytes(spec, capacity);
  ASSIGN_OR_RETURN(queue.pinned_, Create<Pinned>("pinning host memory", cudaHostAlloc, pinned_bytes,
                                                 cudaHostAllocDefault));
  queue.pinned_bytes_ = {static_cast<std::byte*>(queue.pinned_.get()), pinned_bytes};

  const auto mirror_of = [&](Region region) {
    return Mirror{queue.pinned().subspan(region.offset - layout.step_inputs.offset, region.bytes),
                  region.In(scratch).data()};
  };
  queue.inputs_ = mirror_of(layout.step_inputs);
  queue.outputs_ = mirror_of(layout.step_outputs);
  queue.masks_ = {queue.pinned().subspan(layout.step_outputs.end() - layout.step_inputs.offset),
                  layout.workspace.In(scratch).data()};
  return queue;
}

// Together, these shapes include every matmul and collective that any step can need.
std::vector<StepShape> StepQueue::AllShapes() const {
  const int max_sequences = PaddedRows(capacity_.max_num_seqs, capacity_);
  std::vector<StepShape> shapes;
  for (int rows = 0; rows < capacity_.max_num_batched_tokens;) {
    rows = PaddedRows(rows + 1, capacity_);
    shapes.push_back({.rows = rows, .scored = rows});
    if (rows <= max_sequences) shapes.push_back({.rows = rows, .sampled = rows, .decodes = true});
  }
  return shapes;
}

absl::Status StepQueue::Rehearse(Launch launch) {
  for (const StepShape& shape : AllShapes()) RETURN_IF_ERROR(RunPadding(shape, launch));
  return absl::OkStatus();
}

absl::Status StepQueue::RecordGraphs(Launch launch) {
  for (const StepShape& shape : AllShapes()) {
    if (!shape.decodes || !capacity_.cuda.use_graphs) continue;
    const StagedStep staged = Stage({}, shape, cut_rules_, inputs_, outputs_);
    ASSIGN_OR_RETURN(decode_graphs_[shape.rows], Record(stream(), [&] { return launch(staged); }));
    RETURN_IF_ERROR(RunPadding(shape, launch));  // A graph takes memory at its first launch too.
  }
  return absl::OkStatus();
}

absl::Status StepQueue::Run(const StepViews& step, Launch launch, Launch draw_masked) {
  ASSIGN_OR_RETURN(const StagedStep staged, Begin(step, ShapeOf(step, capacity_), launch));
  if (step.masks != nullptr) RETURN_IF_ERROR(draw_masked(staged));
  return Finish(step, staged);
}

absl::Status StepQueue::RunPadding(const StepShape& shape, Launch launch) {
  ASSIGN_OR_RETURN(const StagedStep staged, Begin({}, shape, launch));
  return Finish({}, staged);
}

absl::StatusOr<StagedStep> StepQueue::Begin(const StepViews& step, const StepShape& shape,
                                            Launch launch) {
  const StagedStep staged = Stage(step, shape, cut_rules_, inputs_, outputs_);
  RETURN_IF_ERROR(Upload(stream(), inputs_.host.data(), inputs_.device, staged.input_bytes));
  const auto graph = shape.decodes ? decode_graphs_.find(shape.rows) : decode_graphs_.end();
  RETURN_IF_ERROR(graph == decode_graphs_.end() ? launch(staged) : Replay(stream(), graph->second));
  return staged;
}

absl::Status StepQueue::Finish(const StepViews& step, const StagedStep& staged) {
  RETURN_IF_ERROR(Download(stream(), outputs_.device, outputs_.host.data(), staged.output_bytes));
  RETURN_IF_ERROR(collectives_ == nullptr ? Wait(stream()) : collectives_->Wait());
  Unstage(staged, outputs_, step);
  return absl::OkStatus();
}

}  // namespace cistern::cuda
