#include "kernels/cuda/step_queue.h"

namespace cistern::cuda {

absl::StatusOr<StepQueue> StepQueue::Open(const Capacity& capacity, const CudaScratchLayout& layout,
                                          std::span<std::byte> scratch) {
  StepQueue queue;
  queue.capacity_ = capacity;
  ASSIGN_OR_RETURN(queue.stream_, Create<Stream>("making a stream", cudaStreamCreateWithFlags,
                                                 cudaStreamNonBlocking));
  const size_t pinned_bytes = CudaPinnedBytes(layout);
  ASSIGN_OR_RETURN(queue.pinned_, Create<Pinned>("pinning host memory", cudaHostAlloc, pinned_bytes,
                                                 cudaHostAllocDefault));
  queue.pinned_bytes_ = {static_cast<std::byte*>(queue.pinned_.get()), pinned_bytes};

  const auto mirror_of = [&](Region region) {
    return Mirror{queue.pinned().subspan(region.offset - layout.step_inputs.offset, region.bytes),
                  region.In(scratch).data()};
  };
  queue.inputs_ = mirror_of(layout.step_inputs);
  queue.outputs_ = mirror_of(layout.step_outputs);
  return queue;
}

absl::Status StepQueue::WarmUp(Launch launch) {
  const int max_sequences = PaddedRows(capacity_.max_num_seqs, capacity_);
  for (int rows = 0; rows < capacity_.max_num_batched_tokens;) {
    rows = PaddedRows(rows + 1, capacity_);
    RETURN_IF_ERROR(Run({}, {.rows = rows, .scored = rows}, launch));
    if (rows > max_sequences) continue;

    // Whatever loads at its first launch must do so before the recording.
    const StepShape decoding = {.rows = rows, .sampled = rows, .decodes = true};
    RETURN_IF_ERROR(Run({}, decoding, launch));
    if (!capacity_.cuda.use_graphs) continue;
    ASSIGN_OR_RETURN(decode_graphs_[rows], Record(decoding, launch));
    RETURN_IF_ERROR(Run({}, decoding, launch));
  }
  return absl::OkStatus();
}

absl::Status StepQueue::Run(const StepViews& step, Launch launch) {
  return Run(step, ShapeOf(step, capacity_), launch);
}

absl::Status StepQueue::Run(const StepViews& step, const StepShape& shape, Launch launch) {
  const StagedStep staged = Stage(step, shape, cut_rules_, inputs_, outputs_);
  RETURN_IF_ERROR(Upload(stream(), inputs_.host.data(), inputs_.device, staged.input_bytes));
  const auto graph = shape.decodes ? decode_graphs_.find(shape.rows) : decode_graphs_.end();
  RETURN_IF_ERROR(graph == decode_graphs_.end()
                      ? launch(staged)
                      : Check(cudaGraphLaunch(graph->second.get(), stream()), "launching a graph"));
  RETURN_IF_ERROR(Download(stream(), outputs_.device, outputs_.host.data(), staged.output_bytes));
  RETURN_IF_ERROR(communicator_ == nullptr ? Wait(stream()) : communicator_->Wait());
  Unstage(staged, outputs_, step);
  return absl::OkStatus();
}

absl::StatusOr<StepQueue::Graph> StepQueue::Record(const StepShape& shape, Launch launch) {
  constexpr std::string_view kWhat = "recording a graph (--enforce-eager needs none)";
  RETURN_IF_ERROR(Check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), kWhat));
  absl::Status status = launch(Stage({}, shape, cut_rules_, inputs_, outputs_));
  cudaGraph_t handle = nullptr;
  status.Update(Check(cudaStreamEndCapture(stream(), &handle), kWhat));
  const Owned<cudaGraph_t, cudaGraphDestroy> recording(handle);
  RETURN_IF_ERROR(status);
  return Create<Graph>(kWhat, cudaGraphInstantiateWithFlags, recording.get(), 0);
}

}  // namespace cistern::cuda
