#include "scheduler/api/grpc/relay/relay.h"

#include <openssl/ssl.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <tuple>
#include <utility>

#include "scheduler/api/tls_memory.h"

namespace cistern::grpc_api {
namespace {

// How often deadlines are checked. A connection with no call must also be idle for this long before
// it is closed for a new one.
constexpr std::chrono::milliseconds kTick(100);
constexpr std::chrono::seconds kStopGrace(1);
constexpr int kEventsPerTurn = 16;

// How many closed connections the library may still hold, beyond the limit on connections.
constexpr size_t kMaxClosing = 8;

// The ids in epoll's events. A connection's id has the top bit set and the lowest clear, and its
// local socket has the next number.
constexpr uint64_t kListenerId = 0;
constexpr uint64_t kBellId = 2;
constexpr uint64_t kConnectionBit = uint64_t{1} << 63;
constexpr uint64_t kLibraryBit = 1;

// Both ports share a TLS context. Only this one's sockets have application data.
int ChooseHttp2(SSL* tls, const unsigned char** chosen, unsigned char* chosen_size,
                const unsigned char* offered, unsigned int offered_size, void* /*argument*/) {
  static constexpr std::array<unsigned char, 3> kHttp2 = {2, 'h', '2'};
  unsigned char* match = nullptr;
  if (SSL_get_app_data(tls) == nullptr ||
      SSL_select_next_proto(&match, chosen_size, kHttp2.data(), kHttp2.size(), offered,
                            offered_size) != OPENSSL_NPN_NEGOTIATED) {
    return SSL_TLSEXT_ERR_NOACK;
  }
  *chosen = match;
  return SSL_TLSEXT_ERR_OK;
}

Socket GrpcSocket(Descriptor client, const Security& security) {
  Socket socket(std::move(client), security);
  if (SSL* const tls = socket.tls()) {
    SSL_set_app_data(tls, tls);
    if (security.wants_client_certificates()) {
      SSL_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
    }
  }
  return socket;
}

}  // namespace

Relay::Relay(Descriptor listener, const ServingLimits& limits, const Security& security)
    : listener_(std::move(listener)),
      port_(LocalPort(listener_)),
      limits_(limits),
      security_(security),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      bell_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {}

absl::Status Relay::Start(RelayConnection::Serve serve) {
  if (!epoll_.valid() || !bell_.valid()) return SystemError(errno, "cannot start the gRPC server");
  if (security_.uses_tls()) {
    SSL_CTX_set_alpn_select_cb(security_.tls.context.get(), ChooseHttp2, nullptr);
  }
  serve_ = std::move(serve);
  uint32_t bell_events = 0;
  Watch(bell_.get(), kBellId, EPOLLIN, bell_events);
  SetAccepting(true);
  thread_ = std::thread([this] { Run(); });
  return absl::OkStatus();
}

void Relay::StopAccepting() {
  const std::scoped_lock lock(mutex_);
  SetAccepting(false);
  listener_ = Descriptor();
  for (auto& [id, watched] : connections_) {
    if (!watched.connection->serving()) watched.connection->Close();
  }
}

void Relay::SendAwayIdle() {
  const std::scoped_lock lock(mutex_);
  for (auto next = connections_.begin(); next != connections_.end();) {
    const auto entry = next++;
    RelayConnection& connection = *entry->second.connection;
    if (!connection.open() || connection.filter().has_streams() || !connection.delivered()) {
      continue;
    }
    connection.SendAway();
    Rewatch(entry);
  }
}

void Relay::Stop() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    stop_by_ = clock().Now() + kStopGrace;
    Wake(kBellId);
  }
  thread_.join();
}

bool Relay::AllDelivered() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(connections_, [](const auto& entry) {
    return !entry.second.connection->open() || entry.second.connection->delivered();
  });
}

RelayConnection* Relay::Find(uint64_t connection_id) {
  const auto entry = connections_.find(connection_id);
  const bool open = entry != connections_.end() && entry->second.connection->open();
  return open ? entry->second.connection.get() : nullptr;
}

void Relay::Run() {
  pthread_setname_np(pthread_self(), "grpc-relay");
  LimitThreadTlsHeap(GrpcTlsBytes(limits_));
  Clock::time_point next_tick;
  while (true) {
    std::array<epoll_event, kEventsPerTurn> events;
    const int count = epoll_wait(epoll_.get(), events.data(), kEventsPerTurn, kTick.count());
    std::unique_lock lock(mutex_);
    for (int index = 0; index < count; ++index) {
      if (index > 0) {  // Lets the dispatcher in.
        lock.unlock();
        lock.lock();
      }
      OnEvent(events[index].data.u64, events[index].events);
    }
    const Clock::time_point now = clock().Now();
    if (now >= next_tick) {
      next_tick = now + kTick;
      Tick();
    }
    if (stop_by_ && (NumOpen() == 0 || now >= *stop_by_)) {
      connections_.clear();
      return;
    }
  }
}

void Relay::OnEvent(uint64_t id, uint32_t events) {
  if (id == kListenerId) {
    Accept();
  } else if (id == kBellId) {
    eventfd_t ignored = 0;
    eventfd_read(bell_.get(), &ignored);
    for (const uint64_t woken : std::exchange(woken_, {})) {
      if (woken != kBellId) OnEvent(woken, 0);
    }
  } else if (const auto entry = connections_.find(id & ~kLibraryBit); entry != connections_.end()) {
    const bool is_library = (id & kLibraryBit) != 0;
    entry->second.connection->Advance(is_library ? 0 : events, is_library ? events : 0);
    Rewatch(entry);
  }
}

void Relay::Tick() {
  ShedHeldBytes();
  const bool crowded = crowded_ || NumOpen() >= limits_.max_grpc_connections;
  for (auto next = connections_.begin(); next != connections_.end();) {
    const auto entry = next++;
    entry->second.connection->OnTick(crowded);
    Rewatch(entry);
  }
  SetAccepting(true);
}

// A client that cannot be taken yet waits in the kernel's backlog.
void Relay::Accept() {
  if (!listener_.valid()) return;
  Room room = Room::kMade;
  if (connections_.size() >= limits_.max_grpc_connections + kMaxClosing) room = Room::kSoon;
  while (room == Room::kMade &&
         (NumOpen() >= limits_.max_grpc_connections || !ThreadTlsHeapHasRoom())) {
    room = MakeRoom();
  }
  if (room == Room::kSoon) {
    SetAccepting(false);
    return;
  }
  Descriptor client(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  // Running out of descriptors leaves the port readable, so trying again at once would spin.
  if (!client.valid() && errno != EAGAIN && errno != ECONNABORTED) SetAccepting(false);
  if (!client.valid() || room == Room::kNone) return;

  SizeBuffers(client, limits_, NumOpen());
  const uint64_t id =
      (std::uniform_int_distribution<uint64_t>()(random_) | kConnectionBit) & ~kLibraryBit;
  connections_.try_emplace(
      id, std::make_unique<RelayConnection>(id, GrpcSocket(std::move(client), security_), shared_,
                                            limits_, serve_, [this, id] { Wake(id); }));
  OnEvent(id, 0);
}

// Closes the connection that has been idle longest. One whose calls are all stalled uploads or
// health watches is idle too, but goes after any that has no call.
Relay::Room Relay::MakeRoom() {
  const Clock::time_point now = clock().Now();
  Room room = Room::kNone;
  std::optional<std::tuple<bool, Clock::time_point, uint64_t>> best;
  for (const auto& [id, watched] : connections_) {
    RelayConnection& connection = *watched.connection;
    if (!connection.open()) continue;
    const std::optional<Clock::time_point> since = connection.filter().idle_since();
    if (!since) continue;
    room = Room::kSoon;
    const bool has_calls = connection.filter().has_streams();
    // A connection that has sent nothing yet may be in the middle of its TLS handshake.
    const bool at_rest = !has_calls && connection.filter().has_preface();
    if (now - *since < (at_rest ? kTick : kMinPauseToGiveWay)) continue;
    const std::tuple rank(has_calls, *since, id);
    if ((!best || rank < *best) && connection.delivered()) best = rank;
  }
  if (!best) return room;
  const auto entry = connections_.find(std::get<uint64_t>(*best));
  entry->second.connection->SendAway();
  Rewatch(entry);
  return Room::kMade;
}

// Only connections that stall in mid-frame or read nothing hold bytes here for long. If very many
// do so at once, those that hold the most are closed.
void Relay::ShedHeldBytes() {
  std::multimap<int64_t, RelayConnection*, std::greater<>> holders;
  int64_t total_bytes = 0;
  for (const auto& [id, watched] : connections_) {
    const int64_t bytes = watched.connection->open() ? watched.connection->held_bytes() : 0;
    if (bytes > 0) holders.emplace(bytes, watched.connection.get());
    total_bytes += bytes;
  }
  for (const auto& [bytes, connection] : holders) {
    if (total_bytes <= RelayHeldBytes(limits_)) break;
    connection->Close();
    total_bytes -= bytes;
  }
}

void Relay::Rewatch(Entry entry) {
  auto& [connection, client_events, library_events] = entry->second;
  if (connection->gone()) {
    connections_.erase(entry);
    SetAccepting(true);
    return;
  }
  const RelayConnection::Wait client = connection->client_wait();
  const RelayConnection::Wait library = connection->library_wait();
  Watch(client.descriptor, entry->first, client.events, client_events);
  Watch(library.descriptor, entry->first | kLibraryBit, library.events, library_events);
}

void Relay::Wake(uint64_t id) {
  if (woken_.empty()) eventfd_write(bell_.get(), 1);
  woken_.insert(id);
}

void Relay::SetAccepting(bool accepting) {
  Watch(listener_.get(), kListenerId, accepting ? uint32_t{EPOLLIN} : 0, listener_events_);
}

// A descriptor with no events is taken out, or a hang-up on it would be reported without end.
void Relay::Watch(int descriptor, uint64_t id, uint32_t events, uint32_t& watched_events) {
  if (descriptor < 0 || events == watched_events) return;
  int operation = events == 0 ? EPOLL_CTL_DEL : EPOLL_CTL_MOD;
  if (watched_events == 0) operation = EPOLL_CTL_ADD;
  epoll_event event{.events = events, .data = {.u64 = id}};
  if (epoll_ctl(epoll_.get(), operation, descriptor, &event) == 0) watched_events = events;
}

int Relay::NumOpen() const {
  return static_cast<int>(std::ranges::count_if(
      connections_, [](const auto& entry) { return entry.second.connection->open(); }));
}

}  // namespace cistern::grpc_api
