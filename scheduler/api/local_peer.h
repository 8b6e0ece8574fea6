#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

#include "common/os/descriptor.h"

namespace cistern {

// What the kernel knows of the other end of a TCP connection, when that is on this machine too.
struct LocalPeer {
  uid_t user = 0;
  int64_t unread_bytes = 0;  // Delivered to its socket, and not yet read by its program.
};

// Unset if the peer is in another network namespace or on another machine, or if the kernel does
// not say. It never blocks.
std::optional<LocalPeer> FindLocalPeer(const Descriptor& connection);

}  // namespace cistern
