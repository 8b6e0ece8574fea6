// How both APIs open their ports.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/os/descriptor.h"
#include "common/os/tcp_listener.h"
#include "common/serving_limits.h"
#include "common/status.h"
#include "common/units.h"

namespace cistern {

// The most that the kernel holds for one connection, which a cgroup counts: both buffers, what
// SendGate lets a write overshoot by, and the socket itself.
inline constexpr int64_t kNarrowSocketBytes = 48 * kKiB;
inline constexpr int64_t kWideSocketBytes = 400 * kKiB;

// OpenListener, with narrow kernel buffers.
absl::StatusOr<Descriptor> Listen(std::string_view protocol, const std::string& host, int port);

// Widens a new connection's buffers, unless the `num_open` other connections on its port may
// already have all the wide buffers that the plan allows.
void SizeBuffers(const Descriptor& connection, const ServingLimits& limits, size_t num_open);

// Holds one connection's writes to its send buffer. The kernel checks that buffer only when it
// starts a segment, so by itself it lets writes overshoot by up to 64 KiB.
class SendGate {
 public:
  // How many of `size` bytes may be written now. After 0, wait until the socket is writable. Any
  // other answer depends on `size` alone, so a write that TLS must repeat is never shortened.
  size_t Allow(const Descriptor& connection, size_t size);

 private:
  int64_t unchecked_bytes_ = 0;  // Allowed since the socket was last seen to have room.
};

// Whether the peer's system has acknowledged all that was written, or never will.
bool IsDelivered(const Descriptor& connection);

}  // namespace cistern
