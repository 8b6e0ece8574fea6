#include "kernels/cuda/overlap.cuh"

namespace cistern::cuda {
namespace {

__global__ void DoNothing() {}

}  // namespace

// A GPU that the build has no machine code for runs the sm_80 PTX, which would not wait.
bool KernelsCanOverlap() {
  static const bool kCanOverlap = [] {
    cudaFuncAttributes attributes{};
    return cudaFuncGetAttributes(&attributes, DoNothing) == cudaSuccess &&
           attributes.ptxVersion >= 90;
  }();
  return kCanOverlap;
}

}  // namespace cistern::cuda
