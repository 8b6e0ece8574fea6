// How both APIs open their ports.
#pragma once

#include <sys/socket.h>

#include <string>
#include <string_view>

#include "common/descriptor.h"
#include "common/status.h"

namespace cistern {

template <typename T>
void SetOption(const Descriptor& socket, int level, int name, T value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

// A non-blocking listener, whose connections have small kernel buffers and send without delay.
// `protocol` is for the error.
absl::StatusOr<Descriptor> Listen(std::string_view protocol, const std::string& host, int port);

int LocalPort(const Descriptor& listener);

// Whether only this machine could reach a listener on `host`.
bool IsLoopback(const std::string& host);

// Whether the peer's system has acknowledged all that was written, or never will.
bool IsDelivered(const Descriptor& connection);

}  // namespace cistern
