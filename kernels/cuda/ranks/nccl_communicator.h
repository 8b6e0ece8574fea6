#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>

#include "kernels/communicator.h"
#include "kernels/views.h"

namespace cistern::cuda {

// Collectives that are queued on a stream like any kernel, and so can be part of a graph. Outside
// one, a long run of them waits for the stream now and then.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // In place, in an order that depends on the size of `x`.
  virtual absl::Status AllReduce(Tensor x) = 0;

  // As Communicator describes it.
  virtual absl::Status AllGather(std::span<std::byte> parts) = 0;

  // Waits for the stream, but fails if a peer is lost, where a plain wait would never return.
  virtual absl::Status Wait() = 0;
};

class StreamCommunicator : public Communicator, public Collectives {
 public:
  absl::Status AllGather(std::span<std::byte> parts) override = 0;

  // Until the next Connect, a collective that has not been made before is an error: its graph would
  // take memory.
  virtual void Freeze() = 0;
};

struct NcclSetup {
  int ordinal = 0;
  int rank = 0;
  int num_ranks = 1;
  cudaStream_t stream = nullptr;
  bool use_graphs = true;

  // NCCL cannot drop its connections while a graph refers to them.
  std::function<void()> destroy_graphs;
};

// NCCL is loaded only here, so a single GPU does not need it.
absl::StatusOr<std::unique_ptr<StreamCommunicator>> MakeNcclCommunicator(NcclSetup setup);

}  // namespace cistern::cuda
