// The simulated device, and the one way in to it. libcudart exports this, so that the stand-in for
// another library can queue work that computes on the host:
//
//   Call("ncclBroadcast", [&](Device& device) {
//     device.streams.Enqueue(stream, {[=, &device] { Send(device.memory.Read(from, size)); }});
//   });

#pragma once

#include <driver_types.h>

#include <bit>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "tests/gpusim/machine/global_memory.h"
#include "tests/gpusim/runtime/allocator.h"
#include "tests/gpusim/runtime/counters.h"
#include "tests/gpusim/runtime/kernels.h"
#include "tests/gpusim/runtime/settings.h"
#include "tests/gpusim/runtime/streams.h"

namespace cistern::gpusim {

struct Device {
  // Counts a wait that has just ended.
  void NoteWait();
  // Takes device memory the first time that it is called with this name.
  void LoadOnce(const std::string& name, uint64_t bytes);

  Settings settings = Settings::FromEnvironment();
  Counters counters;
  GlobalMemory memory;
  Allocator allocator{settings, memory, counters};
  Kernels kernels{memory, allocator, counters, settings};
  Streams streams;

  // By handle.
  std::map<uintptr_t, Graph> graphs;
  std::map<uintptr_t, Graph> executable_graphs;
  uintptr_t next_graph_handle = 1;

  std::set<std::string> loaded;
};

// Runs the body of an API function under the device's lock, unless there is a sticky error or
// GPUSIM_FAIL says that this call fails. Reports a Fault from the body, and returns its code or a
// Refusal's.
cudaError_t Call(std::string_view function, absl::FunctionRef<void(Device&)> body);

// The sticky error, or cudaSuccess.
cudaError_t StickyError();

// Forgets the device and its error. The next call makes a new one.
void ResetDevice();

inline uint64_t AddressOf(const void* pointer) { return std::bit_cast<uint64_t>(pointer); }

}  // namespace cistern::gpusim
