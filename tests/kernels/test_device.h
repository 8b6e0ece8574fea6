// All that the op suite needs of a device. The suite is linked once with each definition of this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/capacity.h"
#include "common/model/model_spec.h"
#include "kernels/backend.h"

namespace cistern {

// One way of computing on the device.
struct BackendKind {
  std::string name;
  std::string description;  // How the report's ends, with two threads.
  std::string warning;      // Likewise. Empty if there is none.
  DeviceKind device = DeviceKind::kCpu;
  DType operand_dtype = DType::kF32;
  std::vector<DType> weight_dtypes;
  std::vector<DType> kv_dtypes;
  int width_multiple = 1;  // Of a tensor's columns.
  CpuArithmetic cpu_arithmetic = CpuArithmetic::kF32;
  int bf16_head_multiple = 1;  // Of the heads that its own attention kernel takes, on the CPU.
  int64_t cpu_id = 0;          // As in cpu/test_cpus.h.
};

namespace test_device {

// Every kind that can run here. It does not touch the device.
std::vector<BackendKind> Kinds();

bool IsSimulated();

size_t ScratchBytes(const ModelSpec& spec, const Capacity& capacity);
int LogitsTileRows(const Capacity& capacity);

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const BackendKind& kind, const ModelSpec& spec,
                                                     const Capacity& capacity,
                                                     std::span<std::byte> scratch);

// The device's memory. Each returns once it is done, and ends the program if it fails.
std::byte* Allocate(size_t num_bytes);
void Free(std::byte* data);
void Fill(std::span<std::byte> to, std::byte value);
void Upload(std::span<const std::byte> bytes, std::byte* to);
void Download(std::span<const std::byte> bytes, std::byte* to);

}  // namespace test_device
}  // namespace cistern
