#include "worker/service/ping.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>

#include "common/os/descriptor.h"

namespace cistern {

absl::Status PingWorker(uint16_t port) {
  constexpr timeval kTimeout = {.tv_sec = 3};
  const std::string name = fmt::format("the worker on port {}", port);
  const Descriptor connection(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address = {
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    setsockopt(connection.get(), SOL_SOCKET, option, &kTimeout, sizeof(kTimeout));
  }
  if (connect(connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) !=
      0) {
    return SystemError(errno, name);
  }
  shutdown(connection.get(), SHUT_WR);
  char byte = 0;
  if (recv(connection.get(), &byte, 1, 0) >= 0 || errno == ECONNRESET) return absl::OkStatus();
  return absl::DeadlineExceededError(
      fmt::format("{} did not react in {} seconds", name, kTimeout.tv_sec));
}

}  // namespace cistern
