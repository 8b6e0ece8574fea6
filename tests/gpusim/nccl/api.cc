// NCCL's functions, for non-blocking communicators. As on a GPU, a collective holds up its stream
// until every rank has reached it or the communicator is aborted.

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <string_view>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/half.h"
#include "tests/gpusim/nccl/mesh.h"
#include "tests/gpusim/runtime/device.h"

namespace cistern::gpusim {
namespace {

constexpr uint64_t kBufferBytes = 8 << 20;

// Shared with queued work, which may outlive the handle.
struct Group {
  int rank = 0;
  int num_ranks = 0;
  std::optional<Mesh> mesh;  // Until it is aborted.
  bool joined = false;
  bool call_in_progress = false;  // Until the next ncclCommGetAsyncError.
};

using Handle = std::shared_ptr<Group>;

Handle& Open(ncclComm_t communicator) {
  if (communicator == nullptr) Fail(cudaErrorInvalidValue, "the communicator is null");
  return *reinterpret_cast<Handle*>(communicator);
}

ncclResult_t LibraryCall(std::string_view function, ncclResult_t on_success,
                         absl::FunctionRef<void(Device&)> body) {
  return Call(function, body) == cudaSuccess ? on_success : ncclUnhandledCudaError;
}

size_t BytesOf(ncclDataType_t type) {
  if (type == ncclUint8) return 1;
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  if (type != ncclFloat32) Unsupported("NCCL's type ", static_cast<int>(type));
  return 4;
}

// The header of each message, on which every rank must agree.
struct Signature {
  friend bool operator==(const Signature&, const Signature&) = default;

  size_t bytes() const { return count * BytesOf(type); }
  std::string Describe() const {
    return Cat(reduces != 0 ? "ncclAllReduce" : "ncclAllGather", " of ", count, " of type ",
               static_cast<int>(type));
  }

  size_t count = 0;
  ncclDataType_t type = ncclUint8;
  int reduces = 0;
};

// total += term, rounded to their type.
void Add(ncclDataType_t type, const std::byte* term, std::byte* total) {
  uint32_t a = 0;
  uint32_t b = 0;
  std::memcpy(&a, term, BytesOf(type));
  std::memcpy(&b, total, BytesOf(type));
  uint32_t sum = std::bit_cast<uint32_t>(std::bit_cast<float>(a) + std::bit_cast<float>(b));
  if (type == ncclFloat16) sum = ToF16(FromF16(a) + FromF16(b));
  if (type == ncclBfloat16) sum = ToBf16(FromBf16(a) + FromBf16(b));
  std::memcpy(total, &sum, BytesOf(type));
}

// One call, which a graph runs many times.
class Collective {
 public:
  Collective(Handle group, Signature signature, uint64_t from, uint64_t to, GlobalMemory& memory)
      : group_(std::move(group)), signature_(signature), from_(from), to_(to), memory_(memory) {}

  bool Ready() {
    if (!group_->mesh || parts_) return true;
    if (!std::exchange(sent_, true)) {
      Mesh::Message message(sizeof(Signature) + signature_.bytes());
      std::memcpy(message.data(), &signature_, sizeof(Signature));
      // A sum must not read unwritten bytes. A gather only copies, so it may.
      if (signature_.reduces != 0) memory_.Read(from_, signature_.bytes());
      memory_.Download(&message[sizeof(Signature)], from_, signature_.bytes());
      group_->mesh->Send(message);
    }
    parts_ = group_->mesh->Receive();
    return parts_.has_value();
  }

  void Run() {
    const size_t bytes = signature_.bytes();
    std::byte* out =
        memory_.Write(to_, signature_.reduces != 0 ? bytes : bytes * group_->num_ranks);
    const auto parts = std::exchange(parts_, std::nullopt);
    sent_ = false;
    if (!parts) return;  // Aborted, which leaves whatever was there.
    for (int rank = 0; rank < group_->num_ranks; ++rank) {
      Signature theirs;
      std::memcpy(&theirs, (*parts)[rank].data(), sizeof(theirs));
      if (theirs != signature_) {
        Fail(cudaErrorIllegalState, "rank ", group_->rank, " is in ", signature_.Describe(),
             ", and rank ", rank, " in ", theirs.Describe());
      }
      if (signature_.reduces == 0) {
        std::memcpy(out + (rank * bytes), &(*parts)[rank][sizeof(Signature)], bytes);
      }
    }
    if (signature_.reduces != 0) Reduce(*parts, out);
  }

 private:
  // As in a ring all-reduce, each chunk of the message is summed starting from a different rank.
  void Reduce(const std::vector<Mesh::Message>& parts, std::byte* out) const {
    const size_t size = BytesOf(signature_.type);
    for (size_t i = 0; i < signature_.count; ++i) {
      const size_t first = i * parts.size() / signature_.count;
      const auto term = [&](size_t hop) {
        return &parts[(first + hop) % parts.size()][sizeof(Signature) + (i * size)];
      };
      std::memcpy(out + (i * size), term(0), size);
      for (size_t hop = 1; hop < parts.size(); ++hop)
        Add(signature_.type, term(hop), out + (i * size));
    }
  }

  Handle group_;
  Signature signature_;
  uint64_t from_;
  uint64_t to_;
  GlobalMemory& memory_;
  bool sent_ = false;
  std::optional<std::vector<Mesh::Message>> parts_;
};

void Enqueue(Device& device, ncclComm_t communicator, Signature signature, const void* from,
             void* to, cudaStream_t stream) {
  const Handle& group = Open(communicator);
  if (!group->joined || std::exchange(group->call_in_progress, true)) {
    Fail(cudaErrorIllegalState, "the communicator's last call is still in progress");
  }
  ++device.counters.nccl_calls;
  device.LoadOnce(Cat("NCCL kernel ", signature.reduces, " ", static_cast<int>(signature.type)),
                  256 << 10);
  const auto collective =
      std::make_shared<Collective>(group, signature, AddressOf(from), AddressOf(to), device.memory);
  device.streams.Enqueue(stream, {.run = [collective] { collective->Run(); },
                                  .ready = [collective] { return collective->Ready(); }});
  device.streams.CheckBacklog(stream);
}

// Each rank's first message is its device.
void TryToJoin(Group& group, Mesh& mesh) {
  const auto devices = mesh.Receive();
  if (!devices) return;
  for (const Mesh::Message& device : *devices) {
    if (std::ranges::count(*devices, device) > 1) {
      Fail(cudaErrorInvalidValue, "two ranks are on one GPU");
    }
  }
  group.joined = true;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "unhandled cuda error";
}

ncclResult_t ncclGetVersion(int* version) {
  const char* chosen = std::getenv("GPUSIM_NCCL_VERSION");
  *version = chosen == nullptr ? NCCL_VERSION_CODE : std::stoi(chosen);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return LibraryCall(__func__, ncclSuccess, [&](Device&) {
    std::random_device random;
    *id = {};
    Cat("gpusim-", random(), "-", random()).copy(id->internal, sizeof(id->internal) - 1);
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int num_ranks, ncclUniqueId id,
                                    int rank, ncclConfig_t* config) {
  int ordinal = 0;
  if (cudaGetDevice(&ordinal) != cudaSuccess) return ncclUnhandledCudaError;
  return LibraryCall(__func__, ncclInProgress, [&](Device& device) {
    if (config == nullptr || config->blocking != 0) Unsupported("a blocking communicator");
    if (rank < 0 || rank >= num_ranks) Fail(cudaErrorInvalidValue, "there is no rank ", rank);
    device.LoadOnce("NCCL buffers", kBufferBytes);
    const Handle group = std::make_shared<Group>(rank, num_ranks);
    group->mesh.emplace(id.internal, rank, num_ranks).Send(std::as_bytes(std::span(&ordinal, 1)));
    *communicator = reinterpret_cast<ncclComm_t>(new Handle(group));
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  return LibraryCall(__func__, ncclSuccess, [&](Device&) {
    Group& group = *Open(communicator);
    if (!group.mesh) Fail(cudaErrorInvalidValue, "the communicator was aborted");
    if (!group.joined) TryToJoin(group, *group.mesh);
    group.call_in_progress = false;
    *state = group.joined ? ncclSuccess : ncclInProgress;
    if (group.mesh->broken()) *state = ncclRemoteError;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  return LibraryCall(__func__, ncclSuccess, [&](Device& device) {
    for (const auto& [handle, graph] : device.executable_graphs) {
      if (std::ranges::any_of(graph, [](const Work& work) { return work.ready != nullptr; })) {
        Fail(cudaErrorIllegalState, "this would wait for ever for a graph that uses NCCL");
      }
    }
    Open(communicator)->mesh.reset();
    delete &Open(communicator);
  });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  return LibraryCall(__func__, ncclInProgress, [&](Device& device) {
    const Group& group = *Open(communicator);
    const uint64_t offset = AddressOf(from) - AddressOf(to);
    const uint64_t bytes = count * BytesOf(type);
    if (offset < bytes * group.num_ranks && offset != bytes * group.rank) {
      Fail(cudaErrorInvalidValue, "in place, the source must be the rank's own part");
    }
    Enqueue(device, communicator, {.count = count, .type = type}, from, to, stream);
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  return LibraryCall(__func__, ncclInProgress, [&](Device& device) {
    if (operation != ncclSum || type == ncclUint8) Unsupported("any but a floating-point sum");
    Enqueue(device, communicator, {.count = count, .type = type, .reduces = 1}, from, to, stream);
  });
}

}  // extern "C"
}  // namespace cistern::gpusim
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
