// Streams, graphs, memory, and the simulator's controls and counters.

#include <cuda.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "tests/gpusim/tests/simulator_fixture.h"

namespace cistern::gpusim {
namespace {

using RuntimeTest = SimulatorTest;

constexpr size_t kPage = 2 << 20;

__global__ void Increment(int* data) { ++data[threadIdx.x]; }

// Lasts until the device is reset.
int* NewPinned(int value) {
  int* pinned = nullptr;
  EXPECT_CUDA_OK(cudaHostAlloc(&pinned, sizeof(int), cudaHostAllocDefault));
  *pinned = value;
  return pinned;
}

size_t FreeBytes() {
  size_t free = 0;
  size_t total = 0;
  EXPECT_CUDA_OK(cudaMemGetInfo(&free, &total));
  return free;
}

// Uploads `*pinned`, adds one and downloads it again.
cudaGraphExec_t CaptureRoundTrip(cudaStream_t stream, int* pinned, int* data) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  EXPECT_CUDA_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  cudaMemcpyAsync(data, pinned, sizeof(int), cudaMemcpyHostToDevice, stream);
  Increment<<<1, 1, 0, stream>>>(data);
  cudaMemcpyAsync(pinned, data, sizeof(int), cudaMemcpyDeviceToHost, stream);
  EXPECT_CUDA_OK(cudaStreamEndCapture(stream, &graph));
  EXPECT_CUDA_OK(cudaGraphInstantiate(&executable, graph));
  EXPECT_CUDA_OK(cudaGraphDestroy(graph));
  return executable;
}

TEST_F(RuntimeTest, WorkRunsOnlyWhenItsStreamIsWaitedFor) {
  const DeviceArray data(std::vector{7});
  cudaStream_t stream = NewStream();
  int* result = NewPinned(0);
  Increment<<<1, 1, 0, stream>>>(data.get());
  cudaMemcpyAsync(result, data.get(), sizeof(int), cudaMemcpyDeviceToHost, stream);
  EXPECT_EQ(data.Read()[0], 7);
  EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
  EXPECT_EQ(*result, 0);
  EXPECT_CUDA_OK(cudaStreamQuery(stream));
  EXPECT_EQ(*result, 8);
}

TEST_F(RuntimeTest, OnlyBlockingStreamsWaitForTheDefaultOne) {
  ExpectCaught("nothing waited for earlier work on the default stream", [](bool bug) {
    const DeviceArray<int> data(1);
    cudaStream_t stream = NewStream(bug ? cudaStreamNonBlocking : cudaStreamDefault);
    cudaMemset(data.get(), 0, sizeof(int));
    Increment<<<1, 1, 0, stream>>>(data.get());
    cudaStreamSynchronize(stream);
  });
}

TEST_F(RuntimeTest, PinnedBufferReusedBeforeItsUpload) {
  ExpectCaught("pinned buffer was changed", [](bool bug) {
    const DeviceArray<int> data(1);
    cudaStream_t stream = NewStream();
    int* pinned = NewPinned(1);
    cudaGraphLaunch(CaptureRoundTrip(stream, pinned, data.get()), stream);
    if (!bug) cudaStreamSynchronize(stream);
    *pinned = 5;
  });
}

TEST_F(RuntimeTest, CopyInTheWrongDirectionOrPastAnEnd) {
  ExpectCaught("direction is wrong", [](bool bug) {
    const DeviceArray<int> data(1);
    cudaMemcpy(data.get(), NewPinned(1), 4, bug ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice);
  });
  ExpectCaught("out-of-bounds access to a pinned buffer", [](bool bug) {
    const DeviceArray<int> data(2);
    cudaMemcpy(data.get(), NewPinned(1), 4 + bug, cudaMemcpyHostToDevice);
  });
}

TEST_F(RuntimeTest, UnwrittenBytesReachTheHostAsOnes) {
  const DeviceArray<int> data(9);
  cudaMemset(data.get() + 1, 0, 5 * sizeof(int));
  EXPECT_EQ(data.Read(), (std::vector{-1, 0, 0, 0, 0, 0, -1, -1, -1}));
}

TEST_F(RuntimeTest, GraphReadsItsInputAtEachLaunch) {
  const DeviceArray<int> data(1);
  cudaStream_t stream = NewStream();
  int* pinned = NewPinned(0);
  cudaGraphExec_t graph = CaptureRoundTrip(stream, pinned, data.get());
  EXPECT_CUDA_OK(cudaStreamSynchronize(stream));
  EXPECT_EQ(*pinned, 0);
  *pinned = 40;
  EXPECT_CUDA_OK(cudaGraphLaunch(graph, stream));
  EXPECT_CUDA_OK(cudaGraphLaunch(graph, stream));
  EXPECT_CUDA_OK(cudaStreamSynchronize(stream));
  EXPECT_EQ(*pinned, 42);
}

TEST_F(RuntimeTest, CallsThatACaptureForbids) {
  const std::function<void(cudaStream_t, int*)> calls[] = {
      [](cudaStream_t, int* data) { cudaMalloc(&data, 4); },
      [](cudaStream_t, int* data) { cudaHostAlloc(&data, 4, 0); },
      [](cudaStream_t stream, int*) { cudaStreamSynchronize(stream); },
      [](cudaStream_t stream, int*) { cudaStreamQuery(stream); },
      [](cudaStream_t, int*) { cudaDeviceSynchronize(); },
      [](cudaStream_t, int* data) { Increment<<<1, 1>>>(data); },
      [](cudaStream_t stream, int* data) {
        const int pageable = 0;
        cudaMemcpyAsync(data, &pageable, 4, cudaMemcpyHostToDevice, stream);
      }};
  for (const auto& call : calls) {
    ExpectCaught("capture", [&](bool bug) {
      const DeviceArray data(std::vector{0});
      cudaStream_t stream = NewStream(cudaStreamDefault);
      cudaGraph_t graph = nullptr;
      cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
      if (bug) call(stream, data.get());
      cudaStreamEndCapture(stream, &graph);
      if (!bug) call(stream, data.get());
    });
  }
}

TEST_F(RuntimeTest, CaptureEndedByAnotherThread) {
  ExpectCaught("another thread began", [](bool bug) {
    cudaStream_t stream = NewStream();
    cudaGraph_t graph = nullptr;
    cudaStreamBeginCapture(stream,
                           bug ? cudaStreamCaptureModeGlobal : cudaStreamCaptureModeRelaxed);
    std::thread([&] { cudaStreamEndCapture(stream, &graph); }).join();
  });
}

template <typename Function>
Function* DriverFunction(const char* name) {
  void* function = nullptr;
  EXPECT_CUDA_OK(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function*>(function);
}
#define DRIVER(name) DriverFunction<decltype(name)>(#name)

// A terabyte of addresses, whose second page can be mapped.
class Arena {
 public:
  Arena() { EXPECT_EQ(DRIVER(cuMemAddressReserve)(&base_, 1ull << 40, 0, 0, 0), CUDA_SUCCESS); }

  int* page() const { return std::bit_cast<int*>(base_ + kPage); }

  void Map(bool allow_access = true) {
    const CUmemLocation device{CU_MEM_LOCATION_TYPE_DEVICE, 0};
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = device};
    const CUmemAccessDesc access{device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    EXPECT_EQ(DRIVER(cuMemCreate)(&handle, kPage, &properties, 0), CUDA_SUCCESS);
    EXPECT_EQ(DRIVER(cuMemMap)(base_ + kPage, kPage, 0, handle, 0), CUDA_SUCCESS);
    EXPECT_EQ(DRIVER(cuMemRelease)(handle), CUDA_SUCCESS);
    if (allow_access) DRIVER(cuMemSetAccess)(base_ + kPage, kPage, &access, 1);
  }

  void Unmap() { EXPECT_EQ(DRIVER(cuMemUnmap)(base_ + kPage, kPage), CUDA_SUCCESS); }

 private:
  CUdeviceptr base_ = 0;
};

TEST_F(RuntimeTest, ReleasedMemoryIsHeldUntilItIsUnmapped) {
  const size_t before = FreeBytes();
  Arena arena;
  arena.Map();
  EXPECT_EQ(FreeBytes(), before - kPage);
  arena.Unmap();
  EXPECT_EQ(FreeBytes(), before);
}

TEST_F(RuntimeTest, MappingWithoutAccessOrUnmappedTooEarly) {
  ExpectCaught("unmapped memory", [](bool bug) {
    Arena arena;
    arena.Map(/*allow_access=*/!bug);
    cudaMemset(arena.page(), 0, kPage);
  });
  ExpectCaught("unmapped memory", [](bool bug) {
    Arena arena;
    arena.Map();
    cudaMemset(arena.page(), 0, 4);
    if (!bug) cudaDeviceSynchronize();
    arena.Unmap();
  });
}

TEST_F(RuntimeTest, MemoryMappedAgainIsUnwritten) {
  ExpectCaught("unwritten memory", [](bool bug) {
    Arena arena;
    arena.Map();
    cudaMemset(arena.page(), 0, 4);
    cudaDeviceSynchronize();
    arena.Unmap();
    arena.Map();
    if (!bug) cudaMemset(arena.page(), 0, 4);
    Increment<<<1, 1>>>(arena.page());
  });
}

TEST_F(RuntimeTest, MemoryRunsOutEvenForAFirstLaunchAndNothingSticks) {
  SetControl("GPUSIM_MEMORY", std::to_string(32 << 20));
  int* all = nullptr;
  EXPECT_EQ(cudaMalloc(&all, FreeBytes() + 1), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  EXPECT_CUDA_OK(cudaMalloc(&all, FreeBytes()));
  Increment<<<1, 1>>>(all);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  EXPECT_CUDA_OK(cudaFree(all));
  EXPECT_EQ(FreeBytes(), 16 << 20);
}

TEST_F(RuntimeTest, DevicesAreAsManyAsAskedFor) {
  int count = 0;
  SetControl("GPUSIM_DEVICES", "0");
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorNoDevice);
  SetControl("GPUSIM_DEVICES", "2");
  EXPECT_CUDA_OK(cudaSetDevice(1));
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
  SetControl("CUDA_VISIBLE_DEVICES", "");
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorNoDevice);
}

TEST_F(RuntimeTest, NamedCallsFail) {
  SetControl("GPUSIM_FAIL", "cudaMalloc:2,cudaDeviceSynchronize:3+");
  for (int call = 1; call <= 4; ++call) {
    void* pointer = nullptr;
    EXPECT_EQ(cudaMalloc(&pointer, 4), call == 2 ? cudaErrorMemoryAllocation : cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), call >= 3 ? cudaErrorUnknown : cudaSuccess);
  }
}

TEST_F(RuntimeTest, CountersAreWrittenAtAWait) {
  const std::string path = testing::TempDir() + "gpusim-" + std::to_string(getpid());
  SetControl("GPUSIM_STATS", testing::TempDir() + "gpusim-%p");
  int* data = nullptr;
  EXPECT_CUDA_OK(cudaMalloc(&data, 32 * sizeof(int)));
  cudaStream_t stream = NewStream();
  cudaGraphExec_t graph = CaptureRoundTrip(stream, NewPinned(0), data);
  cudaMemsetAsync(data, 0, 32 * sizeof(int), stream);
  Increment<<<1, 32, 0, stream>>>(data);
  cudaGraphLaunch(graph, stream);
  cudaGraphLaunch(graph, stream);
  EXPECT_CUDA_OK(cudaStreamSynchronize(stream));

  std::ifstream file(path);
  const std::string json(std::istreambuf_iterator<char>(file), {});
  std::remove(path.c_str());
  // The three allocations are the data, the kernel's code and the graph.
  for (
      const char* expected :
      {R"("device_allocations": 3,)", R"("pinned_allocations": 1,)", R"("uploads": 2,)",
       R"("downloads": 2,)", R"("waits": 1,)", R"("graph_launches": 2,)",
       R"("kernel_launches": 1,)",
       R"json(Increment(int*)": {"launches": 3, "busy_blocks": 3, "bytes_read": 136, "bytes_written": 136})json"}) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, expected, json);
  }
}

}  // namespace
}  // namespace cistern::gpusim
