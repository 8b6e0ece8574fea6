#include "scheduler/api/tcp.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "common/units.h"

namespace cistern {
namespace {

// Left alone, the kernel grows each buffer to megabytes, which a cgroup counts. It doubles these
// figures for its own overhead.
constexpr int kNarrowBufferBytes = 8 * kKiB;
constexpr int kWideBufferBytes = 96 * kKiB;

constexpr size_t kMaxWriteBytes = 8 * kKiB;
constexpr int64_t kMaxUncheckedBytes = 4 * kKiB;

}  // namespace

absl::StatusOr<Descriptor> Listen(std::string_view protocol, const std::string& host, int port) {
  return OpenListener(protocol, host, port, kNarrowBufferBytes);
}

// Wide connections need no count of their own: there cannot be more of them than `num_open`.
void SizeBuffers(const Descriptor& connection, const ServingLimits& limits, size_t num_open) {
  if (std::cmp_greater_equal(num_open, limits.max_wide_connections)) return;
  SetBuffers(connection, kWideBufferBytes);
  SetOption(connection, IPPROTO_TCP, TCP_WINDOW_CLAMP, kWideBufferBytes);
}

size_t SendGate::Allow(const Descriptor& connection, size_t size) {
  if (unchecked_bytes_ >= kMaxUncheckedBytes) {
    pollfd watched{.fd = connection.get(), .events = POLLOUT};
    if (poll(&watched, 1, 0) <= 0) return 0;
    unchecked_bytes_ = 0;
  }
  size = std::min(size, kMaxWriteBytes);
  unchecked_bytes_ += static_cast<int64_t>(size);
  return size;
}

bool IsDelivered(const Descriptor& connection) {
  int unacknowledged_bytes = 0;
  ioctl(connection.get(), SIOCOUTQ, &unacknowledged_bytes);
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(connection.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return unacknowledged_bytes == 0 || info.tcpi_state == TCP_CLOSE;
}

}  // namespace cistern
