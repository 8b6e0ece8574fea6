#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "common/serving_limits.h"
#include "scheduler/api/tcp.h"

namespace cistern::grpc_api {

// How much has been read from a TCP connection so far, through any descriptor.
int64_t BytesRead(const Descriptor& connection);

// Accepts TCP connections in gRPC's place, because gRPC can neither limit their number nor say how
// much it has read from one. Those past the limit are closed as they arrive. Thread-safe.
class Listener {
 public:
  // Takes over a non-blocking socket, and must shut it down when it is done with it.
  using Serve = std::function<void(int descriptor)>;

  Listener(Descriptor socket, const ServingLimits& limits)
      : socket_(std::move(socket)), limits_(limits) {}
  ~Listener() { Stop(); }

  int port() const { return LocalPort(socket_); }

  // `serve` is called on the listener's own thread.
  void Start(Serve serve);

  // Stops listening. The open connections stay open.
  void Stop();

  // A connection, by gRPC's name for its peer. Null if it has closed.
  std::shared_ptr<const Descriptor> Find(std::string_view peer_uri) const;

  // Whether every client's system has all that was written to it.
  bool AllDelivered() const;

 private:
  void Run(const Serve& serve);
  void Accept(const Serve& serve);

  const Descriptor socket_;
  const ServingLimits limits_;

  // Only the listener's thread changes the map, so it alone may read it without the lock.
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const Descriptor>> connections_;  // By "address:port".
  std::thread thread_;
};

}  // namespace cistern::grpc_api
