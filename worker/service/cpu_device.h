#pragma once

#include "kernels/cpu/cpu_backend.h"
#include "worker/runtime/device.h"
#include "worker/runtime/host_arena.h"

namespace cistern {

inline Device CpuDevice(cpu::IntegerUnit best_unit = cpu::IntegerUnit::kAmx) {
  return {.kind = DeviceKind::kCpu,
          .name = "cpu",
          .make_arena = MakeHostArena,
          .make_backend = [best_unit](const ModelSpec&, const Capacity& capacity,
                                      std::span<std::byte> scratch, const Peers& peers) {
            return MakeCpuBackend(capacity, scratch, peers, best_unit);
          }};
}

}  // namespace cistern
