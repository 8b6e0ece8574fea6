#pragma once

#include <cstdint>

#include "common/capacity.h"
#include "common/model/model_spec.h"
#include "common/status.h"
#include "common/storage_format.h"

namespace cistern {

struct Band;

// What one kind of device requires of a model and of a worker's memory. The scheduler plans with
// this and the worker allocates with it, so it uses none of the device's libraries.
//
// `spec` is one rank's shard. No size may fall when a number in the capacity rises.
class DeviceNeeds {
 public:
  // Fails, in a line that names the setting, if the device's kernels cannot run this shape.
  virtual absl::Status CheckRuns(const ModelSpec& spec) const = 0;

  // Whether the device can run this model with the capacity's activation type and KV format.
  virtual bool RunsTypes(const ModelSpec& spec, const Capacity& capacity) const = 0;

  // The format that the device keeps a matrix in, if the checkpoint has it in `stored`.
  virtual StorageFormat MatrixFormat(StorageFormat stored, const Capacity& capacity) const = 0;

  // Whether the arena is ordinary host memory, which the worker's own threads can read and write.
  virtual bool ArenaIsOnHost() const = 0;

  // The arena is mapped and released in pages of this size.
  virtual int64_t PageBytes() const = 0;

  // How many rows of logits exist at one time.
  virtual int LogitsTileRows(const Capacity& capacity) const = 0;

  // The back end's scratch memory, which is part of the arena.
  virtual int64_t ScratchBytes(const ModelSpec& spec, const Capacity& capacity) const = 0;

  // What a product with this band needs after that. The arena has the most that any band needs.
  virtual int64_t BandScratchBytes(const Band& /*band*/, const Capacity& /*capacity*/) const {
    return 0;
  }

  // Pinned host memory, through which data is copied to and from the device.
  virtual int64_t PinnedBytes(const ModelSpec& spec, const Capacity& capacity) const = 0;

 protected:
  ~DeviceNeeds() = default;  // Each device has one instance, which is a constant.
};

const DeviceNeeds& NeedsOf(DeviceKind device);

}  // namespace cistern
