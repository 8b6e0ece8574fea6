#include "scheduler/api/tcp.h"

#include <absl/cleanup/cleanup.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <cerrno>

#include "common/units.h"

namespace cistern {
namespace {

// Left alone, the kernel grows each buffer to megabytes, which a cgroup counts. It doubles this
// figure for its own overhead.
constexpr int kKernelBufferBytes = 96 * kKiB;

}  // namespace

absl::StatusOr<Descriptor> Listen(std::string_view protocol, const std::string& host, int port) {
  const std::string context = fmt::format("cannot listen for {} on {}:{}", protocol, host, port);
  if (!std::in_range<uint16_t>(port)) return Invalid("{}: no such port", context);
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* addresses = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &addresses);
  if (error != 0) return Invalid("{}: {}", context, gai_strerror(error));
  const absl::Cleanup free_addresses = [addresses] { freeaddrinfo(addresses); };

  // Of a name with both kinds of address, such as localhost, every client tries the IPv4 one.
  const addrinfo* address = addresses;
  while (address != nullptr && address->ai_family != AF_INET) address = address->ai_next;
  if (address == nullptr) address = addresses;

  Descriptor listener(socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!listener.valid()) return SystemError(errno, context);
  SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(listener, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(listener, SOL_SOCKET, SO_RCVBUF, kKernelBufferBytes);
  SetOption(listener, SOL_SOCKET, SO_SNDBUF, kKernelBufferBytes);
  SetOption(listener, IPPROTO_TCP, TCP_NODELAY, 1);
  if (bind(listener.get(), address->ai_addr, address->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return SystemError(errno, context);
  }
  return listener;
}

int LocalPort(const Descriptor& listener) {
  // The port is in the same place in both families, and this one is the larger.
  sockaddr_in6 address{};
  socklen_t size = sizeof(address);
  getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

}  // namespace cistern
