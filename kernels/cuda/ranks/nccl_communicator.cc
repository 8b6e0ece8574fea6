// The communicator is non-blocking: every wait is a poll here, which a deadline or an interruption
// can end, and so none of our threads is inside NCCL when it is aborted.
//
// In that mode NCCL starts a thread for each call. So each collective is recorded, as a graph of
// its own, when warm-up first makes it, and after that NCCL is only polled.
#include "kernels/cuda/ranks/nccl_communicator.h"

#include <nccl.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <optional>
#include <thread>
#include <tuple>
#include <utility>

#include "kernels/cuda/calls.h"
#include "kernels/cuda/shared_library.h"

namespace cistern::cuda {
namespace {

using Clock = std::chrono::steady_clock;

// A launch blocks once about a thousand are queued, and then nothing polls. Behind a collective
// whose peer is lost, it would block for ever. Each comes with a dozen or so other launches.
constexpr int kMaxQueuedCollectives = 32;

// Earlier versions have been seen to hang in the non-blocking mode.
constexpr int kOldestVersion = NCCL_VERSION(2, 28, 0);

struct Nccl {
  absl::Status Load() {
    ASSIGN_OR_RETURN(const SharedLibrary library, SharedLibrary::Open("libnccl.so.2"));
    decltype(&ncclGetVersion) get_version = nullptr;
    RETURN_IF_ERROR(library.Find("ncclGetVersion", get_version));
    if (int version = 0; get_version(&version) != ncclSuccess || version < kOldestVersion) {
      return absl::FailedPreconditionError(
          fmt::format("this one is {}.{}", version / 10000, version / 100 % 100));
    }
    RETURN_IF_ERROR(library.Find("ncclGetErrorString", get_error_string));
    RETURN_IF_ERROR(library.Find("ncclGetUniqueId", get_unique_id));
    RETURN_IF_ERROR(library.Find("ncclCommInitRankConfig", init_rank));
    RETURN_IF_ERROR(library.Find("ncclCommGetAsyncError", get_async_error));
    RETURN_IF_ERROR(library.Find("ncclCommAbort", abort));
    RETURN_IF_ERROR(library.Find("ncclAllGather", all_gather));
    return library.Find("ncclAllReduce", all_reduce);
  }

  decltype(&ncclGetErrorString) get_error_string = nullptr;
  decltype(&ncclGetUniqueId) get_unique_id = nullptr;
  decltype(&ncclCommInitRankConfig) init_rank = nullptr;
  decltype(&ncclCommGetAsyncError) get_async_error = nullptr;
  decltype(&ncclCommAbort) abort = nullptr;
  decltype(&ncclAllGather) all_gather = nullptr;
  decltype(&ncclAllReduce) all_reduce = nullptr;
};

ncclDataType_t TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kBf16:
      return ncclBfloat16;
    case DType::kF16:
      return ncclFloat16;
    case DType::kF32:
      return ncclFloat32;
  }
  std::abort();
}

class NcclCommunicator final : public StreamCommunicator {
 public:
  NcclCommunicator(const Nccl& nccl, NcclSetup setup) : nccl_(nccl), setup_(std::move(setup)) {}
  ~NcclCommunicator() override { Report(Disconnect()); }

  // Only rank 0's offer has content: the id that the other ranks connect to.
  absl::StatusOr<std::string> Offer(const Membership& membership) override {
    RETURN_IF_ERROR(Disconnect());
    interrupted_ = false;
    timeout_ = membership.timeout;
    if (setup_.rank != 0) return "";
    ncclUniqueId id;
    RETURN_IF_ERROR(Check(nccl_.get_unique_id(&id)));
    return std::string(id.internal, sizeof(id.internal));
  }

  absl::Status Connect(std::span<const std::string> offers) override {
    ncclUniqueId id;
    if (offers[0].size() != sizeof(id.internal)) return Invalid("rank 0's offer is cut");
    std::memcpy(id.internal, offers[0].data(), sizeof(id.internal));
    RETURN_IF_ERROR(Disconnect());
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return Finish(nccl_.init_rank(&communicator_, setup_.num_ranks, id, setup_.rank, &config));
  }

  void Interrupt() override { interrupted_ = true; }
  void Freeze() override { frozen_ = true; }

  absl::Status AllGather(std::span<std::byte> parts) override {
    const size_t size = parts.size() / setup_.num_ranks;
    return Queue({parts.data(), size, std::nullopt}, [&] {
      return nccl_.all_gather(parts.data() + (setup_.rank * size), parts.data(), size, ncclUint8,
                              communicator_, setup_.stream);
    });
  }

  absl::Status AllReduce(Tensor x) override {
    const size_t count = static_cast<size_t>(x.rows) * x.cols;
    return Queue({x.data, count, x.dtype}, [&] {
      return nccl_.all_reduce(x.data, x.data, count, TypeOf(x.dtype), ncclSum, communicator_,
                              setup_.stream);
    });
  }

  absl::Status Wait() override {
    num_queued_ = 0;
    cudaError_t state = cudaErrorNotReady;
    absl::Status status = Poll(Interruptible::kYes, [&](ncclResult_t /*progress*/) {
      state = cudaStreamQuery(setup_.stream);
      return state != cudaErrorNotReady;
    });
    cudaGetLastError();  // "Not ready" is no failure of the next launch.
    if (status.ok()) return cuda::Check(state, "waiting for the GPU");
    RETURN_IF_ERROR(Disconnect());
    return status;
  }

 private:
  enum class Interruptible : bool { kNo, kYes };
  using Call = absl::FunctionRef<ncclResult_t()>;

  // A collective's memory, its count, and the type that it adds up, if it adds.
  using Key = std::tuple<const std::byte*, size_t, std::optional<DType>>;

  absl::Status Check(ncclResult_t result) const {
    if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
    return PeerLost(fmt::format("NCCL says: {}", nccl_.get_error_string(result)));
  }

  // Polls until done(NCCL's state) holds, and then checks that NCCL has no error.
  template <typename Done>
  absl::Status Poll(Interruptible interruptible, const Done& done) {
    if (communicator_ == nullptr) return PeerLost("the epoch ended");
    const Clock::time_point deadline = Clock::now() + timeout_;
    for (bool was_done = false;; std::this_thread::yield()) {
      ncclResult_t state = ncclSuccess;
      RETURN_IF_ERROR(Check(nccl_.get_async_error(communicator_, &state)));
      RETURN_IF_ERROR(Check(state));
      if (was_done) return absl::OkStatus();
      if (interrupted_ && interruptible == Interruptible::kYes) return PeerLost("the epoch ended");
      if (Clock::now() > deadline) return PeerLost("the wait for it timed out");
      was_done = done(state);
    }
  }

  // A call may return before it has connected, or queued its kernel.
  absl::Status Finish(ncclResult_t result, Interruptible interruptible = Interruptible::kYes) {
    if (result != ncclInProgress) return Check(result);
    return Poll(interruptible, [](ncclResult_t state) { return state == ncclSuccess; });
  }

  // A thread of NCCL's adds to the recording, which must not end under it. That needs no peer.
  absl::Status AddToRecording(Call call) { return Finish(call(), Interruptible::kNo); }

  // After a failure, no collective is left to hold up the stream.
  absl::Status Queue(const Key& key, Call call) {
    if (communicator_ == nullptr) return PeerLost("the epoch ended");
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    RETURN_IF_ERROR(
        cuda::Check(cudaStreamIsCapturing(setup_.stream, &capture), "queueing a collective"));
    if (capture != cudaStreamCaptureStatusNone) return AddToRecording(call);

    if (frozen_ && !graphs_.contains(key)) {
      return absl::InternalError(
          fmt::format("a collective of {} was not warmed up", std::get<1>(key)));
    }
    // The driver may wait for the stream when it first sees a graph or one of NCCL's kernels.
    const auto [found, is_new] = graphs_.try_emplace(key);
    if (is_new || num_queued_ == kMaxQueuedCollectives) RETURN_IF_ERROR(Wait());
    ++num_queued_;
    absl::Status status = setup_.use_graphs ? ReplayOrRecord(call, found->second) : Finish(call());
    if (!status.ok()) RETURN_IF_ERROR(Disconnect());
    return status;
  }

  absl::Status ReplayOrRecord(Call call, Graph& graph) {
    if (graph == nullptr) {
      ASSIGN_OR_RETURN(graph, Record(setup_.stream, [&] { return AddToRecording(call); }));
    }
    return Replay(setup_.stream, graph);
  }

  // Aborting makes NCCL's kernels return, so the stream drains.
  absl::Status Disconnect() {
    RETURN_IF_ERROR(cuda::Check(cudaSetDevice(setup_.ordinal), "opening the GPU"));
    if (communicator_ == nullptr) return absl::OkStatus();
    setup_.destroy_graphs();
    graphs_.clear();
    frozen_ = false;
    if (const ncclResult_t result = nccl_.abort(std::exchange(communicator_, nullptr));
        result != ncclSuccess) {
      return absl::InternalError(fmt::format("aborting NCCL: {}", nccl_.get_error_string(result)));
    }
    return cuda::Wait(setup_.stream);
  }

  Nccl nccl_;
  NcclSetup setup_;
  ncclComm_t communicator_ = nullptr;
  std::map<Key, Graph> graphs_;  // Every collective since Connect. Null without `use_graphs`.
  bool frozen_ = false;
  int num_queued_ = 0;  // Since the last Wait.
  std::chrono::milliseconds timeout_{};
  std::atomic<bool> interrupted_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<StreamCommunicator>> MakeNcclCommunicator(NcclSetup setup) {
  Nccl nccl;
  RETURN_IF_ERROR(WithContext(nccl.Load(), "more than one GPU needs NCCL 2.28 or later"));
  return std::make_unique<NcclCommunicator>(nccl, std::move(setup));
}

}  // namespace cistern::cuda
