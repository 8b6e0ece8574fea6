#include "common/os/tcp_listener.h"

#include <absl/cleanup/cleanup.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <utility>

namespace cistern {
namespace {

absl::StatusOr<SocketAddress> Resolve(const std::string& host, int port) {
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
  SocketAddress address{.v6 = {}};
  std::memcpy(&address, chosen->ai_addr, std::min<size_t>(chosen->ai_addrlen, sizeof address));
  return address;
}

}  // namespace

void SetBuffers(const Descriptor& socket, int bytes) {
  SetOption(socket, SOL_SOCKET, SO_RCVBUF, bytes);
  SetOption(socket, SOL_SOCKET, SO_SNDBUF, bytes);
}

absl::StatusOr<Descriptor> OpenListener(std::string_view protocol, const std::string& host,
                                        int port, std::optional<int> buffer_bytes) {
  const std::string context = fmt::format("cannot listen for {} on {}:{}", protocol, host, port);
  if (!std::in_range<uint16_t>(port)) return Invalid("{}: no such port", context);
  const absl::StatusOr<SocketAddress> address = Resolve(host, port);
  RETURN_IF_ERROR(WithContext(address.status(), context));

  Descriptor listener(
      socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!listener.valid()) return SystemError(errno, context);
  SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(listener, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);  // Whatever the host's default is.
  if (buffer_bytes) SetBuffers(listener, *buffer_bytes);
  SetOption(listener, IPPROTO_TCP, TCP_NODELAY, 1);
  if (bind(listener.get(), &address->any, sizeof *address) != 0 ||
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

bool IsLoopback(const std::string& host) {
  const absl::StatusOr<SocketAddress> address = Resolve(host, 0);
  if (!address.ok()) return false;
  if (address->any.sa_family != AF_INET) return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
  return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

}  // namespace cistern
