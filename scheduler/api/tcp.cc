#include "scheduler/api/tcp.h"

#include <absl/cleanup/cleanup.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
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

void SetBuffers(const Descriptor& socket, int bytes) {
  SetOption(socket, SOL_SOCKET, SO_RCVBUF, bytes);
  SetOption(socket, SOL_SOCKET, SO_SNDBUF, bytes);
}

union Address {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
};

absl::StatusOr<Address> Resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* addresses = nullptr;
  const bool bracketed = host.starts_with('[') && host.ends_with(']');  // IPv6, as in a URL.
  const std::string name = bracketed ? host.substr(1, host.size() - 2) : host;
  const int error = getaddrinfo(name.c_str(), std::to_string(port).c_str(), &hints, &addresses);
  if (error != 0) return Invalid("{}", gai_strerror(error));
  const absl::Cleanup free_addresses = [addresses] { freeaddrinfo(addresses); };

  // Of a name with both kinds of address, such as localhost, every client tries the IPv4 one.
  const addrinfo* chosen = addresses;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = addresses;
  Address address{.v6 = {}};
  std::memcpy(&address, chosen->ai_addr, std::min<size_t>(chosen->ai_addrlen, sizeof address));
  return address;
}

}  // namespace

absl::StatusOr<Descriptor> Listen(std::string_view protocol, const std::string& host, int port) {
  const std::string context = fmt::format("cannot listen for {} on {}:{}", protocol, host, port);
  if (!std::in_range<uint16_t>(port)) return Invalid("{}: no such port", context);
  const absl::StatusOr<Address> address = Resolve(host, port);
  RETURN_IF_ERROR(WithContext(address.status(), context));

  Descriptor listener(
      socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!listener.valid()) return SystemError(errno, context);
  SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(listener, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetBuffers(listener, kNarrowBufferBytes);
  SetOption(listener, IPPROTO_TCP, TCP_NODELAY, 1);
  if (bind(listener.get(), &address->any, sizeof *address) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return SystemError(errno, context);
  }
  return listener;
}

// Whenever one is widened, all the wide ones are among the `num_open`, so they need no count.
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

int LocalPort(const Descriptor& listener) {
  // The port is in the same place in both families, and this one is the larger.
  sockaddr_in6 address{};
  socklen_t size = sizeof(address);
  getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

bool IsLoopback(const std::string& host) {
  const absl::StatusOr<Address> address = Resolve(host, 0);
  if (!address.ok()) return false;
  if (address->any.sa_family != AF_INET) return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
  return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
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
