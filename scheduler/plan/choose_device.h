// Chooses between the CPU and the GPU in two stages. The first needs no model, so a GPU that the
// flags demand and the machine lacks is reported before any download.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "scheduler/plan/plan_memory.h"

namespace cistern {

inline constexpr int kMaxRanks = 64;

enum class Device : uint8_t { kAuto, kCpu, kCuda };

// A plan that is only shown may be for another machine.
enum class Purpose : uint8_t { kRun, kShow };

struct DeviceChoice {
  std::optional<Gpu> gpu;  // Unset for the CPU.
  bool may_fall_back = false;
  bool is_assumed = false;  // The GPU is as the flags describe it, and was not probed.
  std::string summary;      // For the log: which device and, unless the flags chose it, why.
};

// The choice as far as it does not depend on the model. Calls `probe` only if a GPU could be used.
absl::StatusOr<DeviceChoice> ChooseDevice(Device asked, const SizingFlags& flags,
                                          const Machine& host, Purpose purpose,
                                          const std::function<absl::StatusOr<Gpu>()>& probe);

// Plans for the chosen device. If the GPU does not suit the model and `choice.may_fall_back` is
// set, changes `choice` to the CPU. A plan that is too large for the machine fails, or gets a
// notice if it is only shown. The error or notice says which quantisation would make it fit, and
// how many ranks the model needs, if either would help.
absl::StatusOr<MemoryPlan> PlanForDevice(const ModelLayout& model, int64_t tokenizer_bytes,
                                         const SizingFlags& flags, const Machine& host,
                                         Purpose purpose, DeviceChoice& choice);

}  // namespace cistern
