// Two ranks in one process, which take turns to poll.

#include <nccl.h>

#include <array>
#include <functional>
#include <vector>

#include "tests/gpusim/tests/simulator_fixture.h"

namespace cistern::gpusim {
namespace {

class TwoRanks {
 public:
  explicit TwoRanks(int second_device = 1) {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    for (const int rank : {0, 1}) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      cudaSetDevice(rank * second_device);
      cudaStreamCreateWithFlags(&streams[rank], cudaStreamNonBlocking);
      ncclCommInitRankConfig(&communicators[rank], 2, id, rank, &config);
    }
    cudaSetDevice(0);
    Poll();
  }

  void Reduce(int rank, size_t count) {
    float* data = numbers[rank].get();
    ncclAllReduce(data, data, count, ncclFloat32, ncclSum, communicators[rank], streams[rank]);
    StateOf(rank);
  }

  void Gather(int rank) {
    float* data = numbers[rank].get();
    ncclAllGather(data + rank, data, 1, ncclFloat32, communicators[rank], streams[rank]);
    StateOf(rank);
  }

  ncclResult_t StateOf(int rank) {
    ncclResult_t state = ncclInternalError;
    ncclCommGetAsyncError(communicators[rank], &state);
    return state;
  }

  // Far more rounds than these small messages need.
  void Poll(const std::vector<int>& ranks = {0, 1}) {
    for (int round = 0; round < 50; ++round) {
      for (const int rank : ranks) {
        StateOf(rank);
        cudaStreamQuery(streams[rank]);
      }
    }
  }

  std::array<ncclComm_t, 2> communicators = {};
  std::array<cudaStream_t, 2> streams = {};
  std::array<DeviceArray<float>, 2> numbers = {DeviceArray(std::vector<float>{1, 2}),
                                               DeviceArray(std::vector<float>{10, 20})};
};

class NcclTest : public SimulatorTest {
 protected:
  void SetUp() override {
    SimulatorTest::SetUp();
    SetControl("GPUSIM_DEVICES", "2");
  }
};

TEST_F(NcclTest, CollectivesRunInOrder) {
  TwoRanks ranks;
  for (const int rank : {0, 1}) {
    ranks.Gather(rank);
    ranks.Reduce(rank, 2);
  }
  ranks.Poll();
  for (const int rank : {0, 1}) EXPECT_EQ(ranks.numbers[rank].Read(), (std::vector<float>{2, 40}));
}

TEST_F(NcclTest, MismatchedSizeIsReported) {
  ExpectCaught("ncclAllReduce of 1", [](bool bug) {
    TwoRanks ranks;
    ranks.Reduce(0, 2);
    ranks.Reduce(1, bug ? 1 : 2);
    ranks.Poll();
  });
}

TEST_F(NcclTest, MismatchedOrderIsReported) {
  ExpectCaught("in ncclAllGather", [](bool bug) {
    TwoRanks ranks;
    ranks.Reduce(0, 1);
    ranks.Gather(0);
    if (bug) ranks.Gather(1);
    ranks.Reduce(1, 1);
    if (!bug) ranks.Gather(1);
    ranks.Poll();
  });
}

TEST_F(NcclTest, TwoRanksOnOneGpuAreReported) {
  ExpectCaught("two ranks are on one GPU", [](bool bug) { TwoRanks(bug ? 0 : 1).Poll(); });
}

TEST_F(NcclTest, FullQueueBehindACollectiveIsReported) {
  ExpectCaught("the launch queue is full", [](bool bug) {
    TwoRanks ranks;
    for (int i = 0; i < (bug ? 1025 : 1024); ++i) ranks.Reduce(0, 2);
    ncclCommAbort(ranks.communicators[0]);
  });
}

TEST_F(NcclTest, GraphThatIsLoadedBehindACollectiveIsReported) {
  ExpectCaught("a graph is first used behind a collective", [](bool bug) {
    TwoRanks ranks;
    for (const int rank : {0, 1}) ranks.Reduce(rank, 2);
    if (!bug) ranks.Poll();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t loaded = nullptr;
    cudaStreamBeginCapture(ranks.streams[0], cudaStreamCaptureModeThreadLocal);
    cudaStreamEndCapture(ranks.streams[0], &graph);
    cudaGraphInstantiate(&loaded, graph, 0);
  });
}

TEST_F(NcclTest, LostPeerHoldsUpTheStreamUntilTheAbort) {
  TwoRanks ranks;
  ranks.Reduce(0, 2);
  ranks.Poll();
  EXPECT_EQ(ranks.StateOf(0), ncclSuccess);
  ncclCommAbort(ranks.communicators[1]);
  ranks.Poll({0});
  EXPECT_EQ(ranks.StateOf(0), ncclRemoteError);
  EXPECT_EQ(cudaStreamQuery(ranks.streams[0]), cudaErrorNotReady);
  ncclCommAbort(ranks.communicators[0]);
  EXPECT_CUDA_OK(cudaStreamSynchronize(ranks.streams[0]));
}

}  // namespace
}  // namespace cistern::gpusim
