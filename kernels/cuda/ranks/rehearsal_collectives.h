#pragma once

#include "kernels/cuda/calls.h"
#include "kernels/cuda/ranks/nccl_communicator.h"

namespace cistern::cuda {

// Stands in for the other ranks until they are connected, so that a step can be run alone. Its sums
// are this rank's term, and every part that it gathers is a copy of this rank's.
class RehearsalCollectives final : public Collectives {
 public:
  RehearsalCollectives(cudaStream_t stream, int rank, int num_ranks)
      : stream_(stream), rank_(rank), num_ranks_(num_ranks) {}

  absl::Status AllReduce(Tensor /*x*/) override { return absl::OkStatus(); }

  absl::Status AllGather(std::span<std::byte> parts) override {
    const size_t size = parts.size() / num_ranks_;
    for (int rank = 0; rank < num_ranks_; ++rank) {
      if (rank == rank_) continue;
      RETURN_IF_ERROR(CopyOnDevice(stream_, &parts[rank_ * size], &parts[rank * size], size));
    }
    return absl::OkStatus();
  }

  absl::Status Wait() override { return cuda::Wait(stream_); }

 private:
  cudaStream_t stream_;
  int rank_;
  int num_ranks_;
};

}  // namespace cistern::cuda
