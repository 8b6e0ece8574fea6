#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "common/serving_limits.h"
#include "scheduler/api/grpc/relay/frame_filter.h"
#include "scheduler/api/read_pace.h"
#include "scheduler/api/socket.h"

namespace cistern::grpc_api {

// Moves bytes between one client's socket and a local socket to the gRPC library, through a
// FrameFilter. It never blocks, and does a bounded amount of work at a time. Not thread-safe.
class RelayConnection {
 public:
  // Gives the library a non-blocking socket to own and serve.
  using Serve = std::function<void(int descriptor)>;

  // A descriptor, or -1, and the epoll events to wait for on it.
  struct Wait {
    int descriptor = -1;
    uint32_t events = 0;
  };

  RelayConnection(uint64_t id, Socket client, FrameFilter::Shared& shared,
                  const ServingLimits& limits, const Serve& serve, std::function<void()> wake);

  // Call Advance with any of these events that have come, or with none after `wake`.
  Wait client_wait() const;
  Wait library_wait() const;
  void Advance(uint32_t client_events, uint32_t library_events);

  // Closes a connection that has stalled, or has had no call for a minute.
  void OnTick(bool crowded);

  // Both close the client's socket. The library's side may take a moment more.
  void SendAway();
  void Close();
  bool open() const { return client_.has_value(); }
  bool gone() const { return !client_ && !library_.valid(); }

  // These need the connection to be open.
  bool serving() const { return library_.valid(); }
  FrameFilter& filter() { return client_->filter; }
  const Descriptor& tcp() const { return client_->socket.tcp(); }
  const std::optional<Digest>& certificate() const { return certificate_; }
  bool delivered();  // Whether the client has acknowledged all that the library wrote.
  int64_t held_bytes();

 private:
  struct Client {
    Client(Socket from, uint64_t id, FrameFilter::Shared& shared, std::function<void()> wake)
        : socket(std::move(from)), filter(id, shared, std::move(wake)) {}

    Socket socket;
    FrameFilter filter;
    std::string unparsed;
  };

  bool ShakeHands();
  bool ReadLibrary();
  bool ReadClient(bool readable);
  bool FlushToClient();
  bool FlushToLibrary();
  bool IsReaderStalled(Clock::time_point now, bool crowded);
  void AwaitLibrary();

  AwakeClock& clock_;
  const ServingLimits& limits_;
  const Serve& serve_;
  const std::function<void()> wake_;

  std::optional<Client> client_;
  std::optional<Digest> certificate_;
  Descriptor library_;  // From the end of the handshake until the library closes its side.

  bool client_is_full_ = false;
  bool library_is_full_ = false;
  const Clock::time_point accepted_;
  Clock::time_point last_write_;
  Clock::time_point next_pace_check_;
  ReadPace read_pace_;
};

}  // namespace cistern::grpc_api
