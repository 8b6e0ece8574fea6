#include "common/model/memory/cpu_needs.h"

#include <cstdlib>

#include "common/model/buffer_sizes.h"

namespace cistern {
namespace {

class Cpu final : public DeviceNeeds {
 public:
  absl::Status CheckRuns(const ModelSpec& /*spec*/) const override { return absl::OkStatus(); }

  bool RunsTypes(const ModelSpec& /*spec*/, const Capacity& capacity) const override {
    // The back end alone decides when 16 bits are bf16.
    return capacity.activation_dtype == DType::kF32 && capacity.kv_format != KvFormat::kBf16;
  }

  StorageFormat MatrixFormat(StorageFormat stored, const Capacity& capacity) const override {
    switch (stored) {
      case StorageFormat::kBf16:
      case StorageFormat::kF16:
      case StorageFormat::kF32:
        return capacity.cpu_arithmetic == CpuArithmetic::kBf16 ? StorageFormat::kBf16 : stored;
      case StorageFormat::kQuantized:
        return stored;
    }
    std::abort();
  }

  bool ArenaIsOnHost() const override { return true; }

  int64_t PageBytes() const override { return kHostPageBytes; }

  int LogitsTileRows(const Capacity& /*capacity*/) const override { return kLogitsTileRows; }

  int64_t ScratchBytes(const ModelSpec& spec, const Capacity& capacity) const override {
    return capacity.num_threads * ThreadScratchBytes(spec.vocab_size);
  }

  int64_t PinnedBytes(const ModelSpec& /*spec*/, const Capacity& /*capacity*/) const override {
    return 0;
  }
};

}  // namespace

const DeviceNeeds& CpuNeeds() {
  static constexpr Cpu kNeeds;
  return kNeeds;
}

}  // namespace cistern
