// The runtime's functions that allocate, copy and fill memory.

#include <bit>
#include <cstring>
#include <vector>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/runtime/api.h"

namespace cistern::gpusim {
namespace {

struct Copy {
  // Checks the direction against the pointers.
  Copy(const Device& device, void* target, const void* source, size_t bytes, cudaMemcpyKind kind)
      : to(static_cast<std::byte*>(target)),
        from(static_cast<const std::byte*>(source)),
        size(bytes),
        to_device(GlobalMemory::IsDeviceAddress(AddressOf(to))),
        from_device(GlobalMemory::IsDeviceAddress(AddressOf(from))) {
    if (to == nullptr || from == nullptr) Fail(cudaErrorInvalidValue, "null pointer in a copy");
    const cudaMemcpyKind actual =
        from_device ? (to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost)
                    : (to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost);
    if (kind != actual && kind != cudaMemcpyDefault) {
      Fail(cudaErrorInvalidValue, "the direction is wrong: the source is a ",
           from_device ? "device" : "host", " pointer and the target a ",
           to_device ? "device" : "host", " pointer");
    }
    if (actual == cudaMemcpyHostToHost) Unsupported("copies within the host");
    pageable = to_device != from_device && !device.allocator.IsPinned(to_device ? from : to, size);
  }

  Work AsWork(Device& device) const {
    if (to_device && from_device) {
      return {[*this, &device] { device.memory.Copy(AddressOf(to), AddressOf(from), size); }};
    }
    if (from_device) {
      const auto download = [*this, &device] {
        device.memory.Download(to, AddressOf(from), size);
        ++device.counters.downloads;
      };
      return {.run = download, .host_target = {to, size}};
    }
    if (!pageable) {
      return {.run = [*this, &device] { Upload(device, from); }, .host_source = {from, size}};
    }
    // The driver stages pageable memory before it returns, but the rest of the copy can be late.
    return {[*this, &device, staged = std::vector(from, from + size)] {
      Upload(device, staged.data());
    }};
  }

  void Upload(Device& device, const std::byte* bytes) const {
    std::memcpy(device.memory.Write(AddressOf(to), size), bytes, size);
    ++device.counters.uploads;
  }

  std::byte* to;
  const std::byte* from;
  size_t size;
  bool to_device;
  bool from_device;
  bool pageable = false;
};

void EnqueueFill(Device& device, void* target, int value, size_t size, cudaStream_t stream) {
  if (size == 0) return;
  device.streams.Enqueue(stream, {[=, &device] {
                           std::memset(device.memory.Write(AddressOf(target), size), value, size);
                         }});
}

void* AllocatePinned(Device& device, size_t size) {
  device.streams.CheckUnsafeCall();
  return size == 0 ? nullptr : device.allocator.AllocatePinned(size);
}

}  // namespace

// The functions' names are NVIDIA's, and their parameters' are ours.
// NOLINTBEGIN(*-inconsistent-declaration-*, *-identifier-naming)
extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return RuntimeCall(__func__, [&](Device& device) {
    *free = device.allocator.free_bytes();
    *total = device.settings.memory_bytes;
  });
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return RuntimeCall(__func__, [&](Device& device) {
    device.streams.CheckUnsafeCall();
    *pointer = size == 0 ? nullptr : std::bit_cast<void*>(device.allocator.Allocate(size));
  });
}

cudaError_t cudaFree(void* pointer) {
  return RuntimeCall(__func__, [&](Device& device) {
    if (pointer == nullptr) return;
    device.streams.WaitForAll();
    device.allocator.Free(AddressOf(pointer));
  });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  return RuntimeCall(__func__, [&](Device& device) { *pointer = AllocatePinned(device, size); });
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return RuntimeCall(__func__, [&](Device& device) { *pointer = AllocatePinned(device, size); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return RuntimeCall(__func__, [&](Device& device) {
    if (pointer == nullptr) return;
    device.streams.WaitForAll();
    device.allocator.FreePinned(pointer);
  });
}

// Despite its name this does not always wait: not for the end of an upload from pageable memory,
// nor for a copy within the device.
cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  return RuntimeCall(__func__, [&](Device& device) {
    if (size == 0) return;
    const Copy copy(device, target, source, size, kind);
    const bool within_device = copy.to_device && copy.from_device;
    const bool staged = copy.to_device && copy.pageable;
    if (staged) device.streams.Wait(nullptr);
    device.streams.Enqueue(nullptr, copy.AsWork(device));
    if (within_device) return;
    if (!staged) device.streams.Wait(nullptr);
    device.NoteWait();
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return RuntimeCall(__func__, [&](Device& device) {
    if (size == 0) return;
    const Copy copy(device, target, source, size, kind);
    if (copy.pageable && device.streams.IsCapturing(stream)) {
      Fail(cudaErrorStreamCaptureUnsupported, "a copy of pageable memory during a capture");
    }
    device.streams.Enqueue(stream, copy.AsWork(device));
    if (copy.pageable && copy.from_device) {
      device.streams.Wait(stream);
      device.NoteWait();
    }
  });
}

// Despite its name, cudaMemset is as asynchronous as cudaMemsetAsync.
cudaError_t cudaMemset(void* target, int value, size_t size) {
  return RuntimeCall(__func__,
                     [&](Device& device) { EnqueueFill(device, target, value, size, nullptr); });
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return RuntimeCall(__func__,
                     [&](Device& device) { EnqueueFill(device, target, value, size, stream); });
}

}  // extern "C"
// NOLINTEND(*-inconsistent-declaration-*, *-identifier-naming)

}  // namespace cistern::gpusim
