#include "scheduler/api/http/http_server.h"

#include <absl/container/flat_hash_map.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <mutex>
#include <thread>
#include <vector>

#include "scheduler/api/http/connection.h"
#include "scheduler/api/shortage.h"
#include "scheduler/api/tls_memory.h"

namespace cistern {
namespace {

using TimePoint = Connection::TimePoint;
using Need = Connection::Need;

// How often deadlines are checked. A connection must also be idle this long before it is evicted.
constexpr std::chrono::milliseconds kTick(100);
constexpr std::chrono::seconds kStopGrace(2);
constexpr int kEventsPerTurn = 64;

// Connections that no request with a body can take, so that probes always find one.
int ProbeReserve(const ServingLimits& limits) {
  return std::min(16, limits.max_http_connections / 4);
}

// The ids in epoll's events. An id is never used twice, so a late event or wake finds nothing.
constexpr uint64_t kListenerId = 0;
constexpr uint64_t kMailboxId = 1;
constexpr uint64_t kFirstConnectionId = 2;

// How other threads wake connections. They share its ownership, so it is never too late to call it.
class Mailbox {
 public:
  const Descriptor& bell() const { return bell_; }

  void Post(uint64_t id) {
    const std::lock_guard lock(mutex_);
    if (ids_.empty()) eventfd_write(bell_.get(), 1);
    ids_.push_back(id);
  }

  std::vector<uint64_t> TakeAll() {
    const std::lock_guard lock(mutex_);
    eventfd_t ignored = 0;
    eventfd_read(bell_.get(), &ignored);
    return std::exchange(ids_, {});
  }

 private:
  const Descriptor bell_{eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
  std::mutex mutex_;
  std::vector<uint64_t> ids_;
};

// EPOLLRDHUP tells of a client that has left even while its body lies unread in the socket.
uint32_t EventsFor(Need need) {
  if (need == Need::kReadable) return EPOLLIN;
  return need == Need::kWritable ? EPOLLOUT : EPOLLRDHUP;
}

}  // namespace

// The I/O thread. Events are level-triggered and each gets one bounded step, so connections take
// turns, and a long reply delays a probe by one piece.
class HttpServer::Listener {
 public:
  Listener(const Services& services, const Security& security, Log& log, Descriptor socket)
      : context_(services, security, log),
        body_slots_(services.limits.max_http_connections - ProbeReserve(services.limits)),
        socket_(std::move(socket)),
        port_(LocalPort(socket_)) {}

  absl::Status Start() {
    if (!Watch(EPOLL_CTL_ADD, socket_.get(), kListenerId, EPOLLIN) ||
        !Watch(EPOLL_CTL_ADD, mailbox_->bell().get(), kMailboxId, EPOLLIN)) {
      return SystemError(errno, "cannot start the HTTP server");
    }
    thread_ = std::thread([this] { Run(); });
    return absl::OkStatus();
  }

  void BeginDrain() {
    context_.draining = true;
    mailbox_->Post(kMailboxId);
  }

  bool drained() const { return drained_; }

  void Stop() {
    stopping_ = true;
    mailbox_->Post(kMailboxId);
    if (thread_.joinable()) thread_.join();
  }

  int port() const { return port_; }

 private:
  struct Watched {
    std::unique_ptr<Connection> connection;
    uint32_t events = 0;
  };
  using Entry = absl::flat_hash_map<uint64_t, Watched>::iterator;

  void Run() {
    pthread_setname_np(pthread_self(), "http");
    LimitThreadTlsHeap(HttpTlsBytes(context_.services.limits));
    while (!stopping_) {
      Turn();
      if (context_.draining && !drained_ && body_slots_.used_bytes() == 0) {
        drained_ = std::ranges::none_of(connections_, [](const auto& entry) {
          return entry.second.connection->is_owed_reply();
        });
      }
    }
    socket_ = Descriptor();
    const TimePoint deadline = context_.clock.Now() + kStopGrace;
    while (context_.clock.Now() < deadline) {
      absl::erase_if(connections_,
                     [](const auto& entry) { return !entry.second.connection->replying(); });
      if (connections_.empty()) break;
      Turn();
    }
    connections_.clear();
  }

  void Turn() {
    std::array<epoll_event, kEventsPerTurn> events;
    const int timeout_ms = connections_.empty() && accepting_ ? -1 : kTick.count();
    const int count = epoll_wait(epoll_.get(), events.data(), kEventsPerTurn, timeout_ms);
    for (int index = 0; index < count; ++index) {
      const uint64_t id = events[index].data.u64;
      if (id == kListenerId) {
        Accept();
      } else if (id == kMailboxId) {
        for (const uint64_t woken : mailbox_->TakeAll()) Serve(woken, 0);
      } else {
        Serve(id, events[index].events);
      }
    }
    if (const TimePoint now = context_.clock.Now(); now >= next_tick_) {
      next_tick_ = now + kTick;
      Tick();
      SetAccepting(true);
    }
  }

  void Accept() {
    const size_t max_connections = context_.services.limits.max_http_connections;
    // Only the first client is known to be waiting, so only that one may evict another connection.
    for (int count = 0; count < kEventsPerTurn; ++count) {
      while (connections_.size() >= max_connections || !ThreadTlsHeapHasRoom()) {
        if (count > 0 || !MakeRoom()) return;
      }
      Descriptor client(accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (!client.valid()) {
        const bool out_of_room = errno == EMFILE || errno == ENFILE || errno == ENOMEM;
        if (out_of_room && count == 0) MakeRoom();
        return;
      }
      SizeBuffers(client, context_.services.limits, connections_.size());
      const uint64_t id = next_id_++;
      if (!Watch(EPOLL_CTL_ADD, client.get(), id, EPOLLIN)) continue;
      auto wake = [mailbox = mailbox_, id] { mailbox->Post(id); };
      Socket socket(std::move(client), context_.security);
      connections_[id] = {
          std::make_unique<Connection>(std::move(socket), context_, body_slots_, wake), EPOLLIN};
      Serve(id, EPOLLIN);
    }
  }

  // Closes the connection that has been idle longest, sparing if it can those whose last reply is
  // still on its way. Without one, clients wait in the kernel's backlog until a connection closes
  // or a tick passes.
  bool MakeRoom() {
    Entry evicted = LongestIdle(/*must_be_delivered=*/true);
    if (evicted == connections_.end()) evicted = LongestIdle(/*must_be_delivered=*/false);
    if (evicted == connections_.end()) {
      SetAccepting(false);
      return false;
    }
    evicted->second.connection->Evict();
    Close(evicted);
    return true;
  }

  Entry LongestIdle(bool must_be_delivered) {
    TimePoint oldest = context_.clock.Now() - kTick;
    Entry found = connections_.end();
    for (Entry entry = connections_.begin(); entry != connections_.end(); ++entry) {
      const Connection& connection = *entry->second.connection;
      const std::optional<TimePoint> since = connection.idle_since();
      if (!since || *since >= oldest || (must_be_delivered && !connection.delivered())) continue;
      oldest = *since;
      found = entry;
    }
    return found;
  }

  // `events` is 0 for a wake.
  void Serve(uint64_t id, uint32_t events) {
    const Entry entry = connections_.find(id);
    if (entry == connections_.end()) return;
    Connection& connection = *entry->second.connection;
    const bool waiting = connection.need() == Need::kWake;
    if (waiting && (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0) {
      Close(entry);
    } else if (waiting || events != 0) {
      connection.Advance();
      Rewatch(entry);
    }
  }

  Connection::Shortage CurrentShortage() const {
    return {.body_slots = body_slots_.used_bytes() == body_slots_.total_bytes(),
            .memory = OthersNeedMemory(context_.services, context_.draining)};
  }

  void Tick() {
    const Connection::Shortage shortage = CurrentShortage();
    for (Entry next = connections_.begin(); next != connections_.end();) {
      const Entry entry = next++;
      entry->second.connection->OnTick(shortage);
      Rewatch(entry);
    }
  }

  void Rewatch(Entry entry) {
    auto& [connection, events] = entry->second;
    const Need need = connection->need();
    if (need == Need::kClose) {
      Close(entry);
    } else if (events != EventsFor(need)) {
      events = EventsFor(need);
      Watch(EPOLL_CTL_MOD, connection->descriptor(), entry->first, events);
    }
  }

  void Close(Entry entry) {
    connections_.erase(entry);
    SetAccepting(true);
  }

  void SetAccepting(bool accepting) {
    if (std::exchange(accepting_, accepting) == accepting || !socket_.valid()) return;
    Watch(EPOLL_CTL_MOD, socket_.get(), kListenerId, accepting ? uint32_t{EPOLLIN} : 0);
  }

  bool Watch(int operation, int descriptor, uint64_t id, uint32_t events) {
    epoll_event event{.events = events, .data = {.u64 = id}};
    return epoll_ctl(epoll_.get(), operation, descriptor, &event) == 0;
  }

  RouteContext context_;
  ByteBudget body_slots_;
  Descriptor socket_;
  const int port_;
  const Descriptor epoll_{epoll_create1(EPOLL_CLOEXEC)};
  const std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  absl::flat_hash_map<uint64_t, Watched> connections_;
  uint64_t next_id_ = kFirstConnectionId;
  TimePoint next_tick_;
  bool accepting_ = true;
  std::atomic<bool> drained_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Services& services,
                                                              const Security& security, Log& log,
                                                              const std::string& host, int port) {
  ASSIGN_OR_RETURN(Descriptor socket, ListenForHttp(host, port));
  auto listener = std::make_unique<Listener>(services, security, log, std::move(socket));
  RETURN_IF_ERROR(listener->Start());
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(listener)));
}

HttpServer::HttpServer(std::unique_ptr<Listener> listener) : listener_(std::move(listener)) {}

HttpServer::~HttpServer() { Stop(); }

int HttpServer::port() const { return listener_->port(); }

void HttpServer::BeginDrain() { listener_->BeginDrain(); }

bool HttpServer::drained() const { return listener_->drained(); }

void HttpServer::Stop() { listener_->Stop(); }

}  // namespace cistern
