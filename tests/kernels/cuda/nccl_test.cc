// NCCL with one rank, which is all that one GPU allows. It still loads, connects, and is recorded.
#include <gtest/gtest.h>

#include <array>

#include "kernels/cuda/calls.h"
#include "kernels/cuda/ranks/nccl_communicator.h"
#include "tests/kernels/test_device.h"

namespace cistern::cuda {
namespace {

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Memory = std::unique_ptr<std::byte, decltype(&test_device::Free)>;

Stream NewStream() {
  return Create<Stream>("", cudaStreamCreateWithFlags, cudaStreamNonBlocking).value();
}

TEST(NcclTest, OneRankConnectsReplaysAGraphAndConnectsAgain) {
  const Stream stream = NewStream();
  Graph graph;
  const auto made =
      MakeNcclCommunicator({.stream = stream.get(), .destroy_graphs = [&] { graph.reset(); }});
  ASSERT_EQ(made.status(), absl::OkStatus());
  StreamCommunicator& communicator = **made;

  const std::array<float, 4> numbers = {1, -2, 3.5F, 4};
  const Memory memory(test_device::Allocate(sizeof(numbers)), test_device::Free);
  for (int epoch = 0; epoch < 2; ++epoch) {
    const std::string offer = communicator.Offer({}).value();
    EXPECT_EQ(graph, nullptr);
    ASSERT_EQ(communicator.Connect({&offer, 1}), absl::OkStatus());

    const auto queue = [&] {
      RETURN_IF_ERROR(communicator.AllReduce({memory.get(), DType::kF32, 1, 4}));
      return communicator.AllGather({memory.get(), sizeof(numbers)});
    };
    graph = Record(stream.get(), queue).value();

    test_device::Upload(std::as_bytes(std::span(numbers)), memory.get());
    ASSERT_EQ(Replay(stream.get(), graph), absl::OkStatus());
    // Outside a recording, the first time makes graphs of its own and the second replays them.
    for (int i = 0; i < 2; ++i) ASSERT_EQ(queue(), absl::OkStatus());
    communicator.Freeze();
    EXPECT_EQ(queue(), absl::OkStatus());
    EXPECT_TRUE(absl::IsInternal(communicator.AllReduce({memory.get(), DType::kF32, 1, 2})));
    ASSERT_EQ(communicator.Wait(), absl::OkStatus());
    std::array<float, 4> result = {};
    ASSERT_EQ(cudaMemcpy(result.data(), memory.get(), sizeof(result), cudaMemcpyDeviceToHost),
              cudaSuccess);
    EXPECT_EQ(result, numbers);

    communicator.Interrupt();
    EXPECT_TRUE(absl::IsUnavailable(communicator.Wait()));
  }
}

// The simulator reports a launch that would block, out of reach of any deadline, if a peer were
// lost.
TEST(NcclTest, CollectivesNeverFillTheLaunchQueue) {
  const Stream stream = NewStream();
  const auto communicator =
      MakeNcclCommunicator({.stream = stream.get(), .destroy_graphs = [] {}}).value();
  const std::string offer = communicator->Offer({}).value();
  ASSERT_EQ(communicator->Connect({&offer, 1}), absl::OkStatus());

  const Memory memory(test_device::Allocate(sizeof(float)), test_device::Free);
  test_device::Fill({memory.get(), sizeof(float)}, std::byte{0});
  for (int i = 0; i < 2000; ++i) {
    ASSERT_EQ(communicator->AllReduce({memory.get(), DType::kF32, 1, 1}), absl::OkStatus()) << i;
  }
  EXPECT_EQ(communicator->Wait(), absl::OkStatus());
}

}  // namespace
}  // namespace cistern::cuda
