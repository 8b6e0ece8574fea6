#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <thread>

#include "common/status.h"
#include "scheduler/api/grpc/relay/fair_mutex.h"
#include "scheduler/api/grpc/relay/relay_connection.h"
#include "scheduler/api/security.h"

namespace cistern::grpc_api {

// Owns the gRPC port and its connections, on a thread of its own. The library sees none of them:
// each is relayed to it over a local socket, after TLS and a FrameFilter. At the limit on
// connections, the one that has been idle longest is closed.
class Relay {
 public:
  Relay(Descriptor listener, const ServingLimits& limits, const Security& security);
  ~Relay() { Stop(); }

  // These are for any thread, and take the mutex themselves.
  absl::Status Start(RelayConnection::Serve serve);
  void StopAccepting();
  void SendAwayIdle();  // Closes the connections that have no call and nothing left to receive.
  void Stop();          // Gives connections a moment to deliver what the library has written.
  bool AllDelivered();  // Whether every client has acknowledged all that was written to it.
  int port() const { return port_; }

  // Guards the connections, their uploads, and the calls and handlers that those lead to.
  FairMutex& mutex() { return mutex_; }

  // These need the mutex. Find returns null for a connection that has closed.
  RelayConnection* Find(uint64_t connection_id);
  AwakeClock& clock() { return shared_.clock; }
  int num_overdrafts() const { return shared_.num_overdrafts; }
  void set_num_free_slots(int count) { shared_.num_free_slots = count; }
  void set_crowded(bool crowded) { crowded_ = crowded; }  // See ReadPace.

 private:
  struct Watched {
    std::unique_ptr<RelayConnection> connection;
    uint32_t client_events = 0;
    uint32_t library_events = 0;
  };
  using Entry = std::map<uint64_t, Watched>::iterator;

  enum class Room : uint8_t { kMade, kSoon, kNone };

  void Run();
  void OnEvent(uint64_t id, uint32_t events);
  void Tick();
  void Accept();
  Room MakeRoom();
  void ShedHeldBytes();
  void Rewatch(Entry entry);
  void Wake(uint64_t id);
  void SetAccepting(bool accepting);
  void Watch(int descriptor, uint64_t id, uint32_t events, uint32_t& watched_events);
  int NumOpen() const;

  Descriptor listener_;
  const int port_;
  const ServingLimits& limits_;
  const Security& security_;
  RelayConnection::Serve serve_;
  const Descriptor epoll_;
  const Descriptor bell_;

  FairMutex mutex_;
  FrameFilter::Shared shared_;
  std::map<uint64_t, Watched> connections_;
  std::set<uint64_t> woken_;
  std::random_device random_;
  uint32_t listener_events_ = 0;
  bool crowded_ = false;
  std::optional<Clock::time_point> stop_by_;
  std::thread thread_;
};

}  // namespace cistern::grpc_api
