// Opens TCP ports.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>

#include "common/os/descriptor.h"
#include "common/status.h"

namespace cistern {

union SocketAddress {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
};

template <typename T>
void SetOption(const Descriptor& socket, int level, int name, T value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

// Fixes the size of both kernel buffers, which otherwise grow with the traffic.
void SetBuffers(const Descriptor& socket, int bytes);

// A non-blocking listener, whose connections send without delay. `protocol` is for the error.
absl::StatusOr<Descriptor> OpenListener(std::string_view protocol, const std::string& host,
                                        int port, std::optional<int> buffer_bytes = {});

int LocalPort(const Descriptor& listener);

// Whether only this machine could reach a listener on `host`.
bool IsLoopback(const std::string& host);

}  // namespace cistern
